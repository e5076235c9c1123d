"""What to read, and how. The defaults are in conf/data/ and conf/eval/; nothing here imports torch."""

import codecs
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from specalign.utils.errors import UserError, require, require_choice, require_positive
from specalign.utils.files import bundled


@dataclass(frozen=True)
class DataSource:
    path: str  # a file, a folder, a glob or a Hub data set
    subset: str | None = None
    split: str = "train"
    column: str | None = None
    encoding: str | None = None
    text_rows: str = "lines"
    weight: float = 1.0
    section: str = "data"  # where its settings are, for messages

    def check(self) -> None:
        require_choice(f"{self.section}.text_rows", self.text_rows, ["lines", "paragraphs"])
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"{self.section}.encoding={self.encoding} is unknown. Try utf-8 or cp1252.") from None


@dataclass(frozen=True)
class DatasetSpec:
    sources: tuple[DataSource, ...]
    max_rows: int | None = None
    every_turn: bool = False
    keeps_answers: bool = False
    max_skipped: float = 0.2

    @classmethod
    def of(cls, path: str, max_rows: int | None = None, **options: Any) -> "DatasetSpec":
        return cls((DataSource(path, **options),), max_rows)

    @cached_property
    def labels(self) -> list[str]:
        """A short name for each source, and no two alike."""
        names = [" ".join(filter(None, [Path(source.path).name, source.subset])) for source in self.sources]
        return [name if names.count(name) == 1 else f"{name} (part {part})" for part, name in enumerate(names, 1)]

    @property
    def name(self) -> str:
        return " + ".join(source.path for source in self.sources)


@dataclass
class FileSettings:
    """The keys that `data` and `eval` share."""

    path: str | None
    subset: str | None
    split: str
    column: str | None
    encoding: str | None
    text_rows: str
    thinking: bool | None
    max_skipped: float

    def source(self, section: str, path: str) -> DataSource:
        return DataSource(path, self.subset, self.split, self.column, self.encoding, self.text_rows, section=section)

    def check_files(self, section: str) -> None:
        self.source(section, "").check()
        require(0 <= self.max_skipped <= 1, f"{section}.max_skipped is a share, from 0 to 1, not {self.max_skipped}.")


@dataclass
class DataSettings(FileSettings):
    mix: list[Any]
    max_rows: int | None
    answers: str
    turns: str | None
    held_out_fraction: float
    max_held_out: int

    @property
    def reading(self) -> DatasetSpec:
        sources = tuple(DataSource(**{key: _typed(key, value) for key, value in part.items()}) for part in self.mix)
        alone = self.source("data", self.path or str(bundled("data") / "prompts.jsonl"))
        keeps = self.answers == "keep"
        every_turn = keeps if self.turns is None else self.turns == "all"
        return DatasetSpec(sources or (alone,), self.max_rows, every_turn, keeps, self.max_skipped)

    def check(self, section: str) -> None:
        self.check_files(section)
        require_positive(section, self, "max_rows", "max_held_out")
        require(0 < self.held_out_fraction < 0.5, f"{section}.held_out_fraction must be above 0 and below 0.5.")
        require_choice(f"{section}.answers", self.answers, ["regenerate", "keep"])
        require_choice(f"{section}.turns", self.turns or "last", ["last", "all"])
        require(not (self.mix and self.path), f"Give {section}.path or {section}.mix, not both.")
        keys = [field.name for field in fields(DataSource) if field.name != "section"]
        for part in self.mix:
            require(
                isinstance(part, dict) and part.get("path") and part.keys() <= set(keys),
                f"Each part of {section}.mix looks like {{path:a.jsonl,weight:2}}, with keys among {', '.join(keys)}. "
                f"This one is {part}.",
            )
            weight = part.get("weight", 1)
            require(type(weight) in (int, float) and weight > 0, f"A weight in {section}.mix must be above 0: {part}.")
        for source in self.reading.sources:
            source.check()


def _typed(key: str, value: Any) -> Any:
    """Hydra reads a split or a column such as 2024 as a number."""
    return value if key == "weight" or value is None else str(value)
