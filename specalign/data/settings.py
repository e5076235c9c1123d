"""Defines the settings that say which prompts to read, and how.

The defaults are in conf/data/ and conf/eval/. Nothing here imports torch.
"""

import codecs
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from specalign.utils.errors import UserError, require, require_choice, require_positive
from specalign.utils.paths import bundled

_DESCRIBED_ROWS = 1000  # the default of `data.synthetic_rows`, where `data.describe` is set
_MIN_ROWS = 3


@dataclass(frozen=True)
class DataSource:
    """Names one source of prompts, and says how to read it."""

    path: str  # a file, a folder, a glob or a Hub data set
    subset: str | None = None
    split: str = "train"
    column: str | None = None
    encoding: str | None = None
    text_rows: str = "lines"
    weight: float = 1.0  # in a mix
    section: str = "data"  # the config section that it comes from, for error messages
    apply_template: bool | None = None  # None applies it to every row but a completions request

    def check(self) -> None:
        """Raises `UserError` for an invalid setting."""
        require_choice(f"{self.section}.text_rows", self.text_rows, ["lines", "paragraphs"])
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"{self.section}.encoding={self.encoding} is unknown. Try utf-8 or cp1252.") from None


@dataclass(frozen=True)
class DatasetSpec:
    """Describes a data set: one source or a weighted mix, and what to take from its rows."""

    sources: tuple[DataSource, ...]
    max_rows: int | None = None
    every_turn: bool = False  # whether each assistant turn of a chat gives a prompt, or only the last
    keeps_answers: bool = False  # whether the data set's own answers are used in place of the target's
    max_skipped: float = 0.2  # the share of the rows that may be unusable

    @classmethod
    def of(cls, path: str, max_rows: int | None = None, **options: Any) -> "DatasetSpec":
        """Describes a single source. `options` are further fields of `DataSource`."""
        return cls(sources=(DataSource(path, **options),), max_rows=max_rows)

    @cached_property
    def labels(self) -> list[str]:
        """Returns a short, unique name for each source."""
        names = [" ".join(filter(None, [Path(source.path).name, source.subset])) for source in self.sources]
        return [name if names.count(name) == 1 else f"{name} (part {number})" for number, name in enumerate(names, 1)]

    @property
    def name(self) -> str:
        return " + ".join(source.path for source in self.sources)


@dataclass
class FileSettings:
    """Holds the keys that the config sections `data` and `eval` share."""

    path: str | None
    subset: str | None
    split: str
    column: str | None
    encoding: str | None
    text_rows: str
    apply_template: bool | None
    thinking: bool | None
    template_kwargs: dict[str, Any]
    max_skipped: float

    def source(self, section: str, path: str) -> DataSource:
        """Returns a source that reads `path` with these settings."""
        return DataSource(
            path=path,
            subset=self.subset,
            split=self.split,
            column=self.column,
            encoding=self.encoding,
            text_rows=self.text_rows,
            section=section,
            apply_template=self.apply_template,
        )

    def check_files(self, section: str) -> None:
        """Raises `UserError` if one of the shared keys is invalid."""
        self.source(section, path="").check()
        require(0 <= self.max_skipped <= 1, f"{section}.max_skipped is a share, from 0 to 1, not {self.max_skipped}.")


@dataclass
class DataSettings(FileSettings):
    """Holds the config section `data`."""

    mix: list[Any]  # a dict of `DataSource` fields for each part
    max_rows: int | None
    synthetic_rows: int | None
    describe: str | None
    answers: str
    turns: str | None
    held_out_fraction: float
    max_held_out: int

    @property
    def num_synthetic_rows(self) -> int:
        """How many prompts the target writes for itself."""
        if self.synthetic_rows is None:
            return _DESCRIBED_ROWS if self.describe else 0
        return self.synthetic_rows

    @property
    def names_prompts(self) -> bool:
        """Whether the user gives prompts."""
        return bool(self.path or self.mix)

    @property
    def reads_prompts(self) -> bool:
        """Whether `dataset_spec` is read. Prompts that the target writes take the place of the bundled ones."""
        return self.names_prompts or not self.num_synthetic_rows

    @property
    def dataset_spec(self) -> DatasetSpec:
        """Returns the data set to read: the mix, or else `path`, or else the bundled prompts."""
        if self.mix:
            sources = tuple(_source_from_mix(part) for part in self.mix)
        else:
            path = self.path or str(bundled("data") / "prompts.jsonl")
            sources = (self.source("data", path),)

        keeps_answers = self.answers == "keep"
        every_turn = keeps_answers if self.turns is None else self.turns == "all"
        return DatasetSpec(
            sources=sources,
            max_rows=self.max_rows,
            every_turn=every_turn,
            keeps_answers=keeps_answers,
            max_skipped=self.max_skipped,
        )

    def check(self, section: str) -> None:
        """Raises `UserError` for an invalid setting."""
        self.check_files(section)
        require_positive(section, self, "max_rows", "max_held_out")
        require(self.num_synthetic_rows >= 0, f"{section}.synthetic_rows must be 0 or more, not {self.synthetic_rows}.")
        require(
            self.reads_prompts or self.num_synthetic_rows >= _MIN_ROWS,
            f"Each split needs a prompt, so {section}.synthetic_rows must be {_MIN_ROWS} or more.",
        )
        require(0 < self.held_out_fraction < 0.5, f"{section}.held_out_fraction must be above 0 and below 0.5.")
        require_choice(f"{section}.answers", self.answers, ["regenerate", "keep"])
        require_choice(f"{section}.turns", self.turns or "last", ["last", "all"])
        require(not (self.mix and self.path), f"Give {section}.path or {section}.mix, not both.")

        for part in self.mix:
            _check_part_of_mix(part, section)
        for source in self.dataset_spec.sources:
            source.check()


def _check_part_of_mix(part: Any, section: str) -> None:
    allowed_keys = [field.name for field in fields(DataSource) if field.name != "section"]
    require(
        isinstance(part, dict) and part.get("path") and part.keys() <= set(allowed_keys),
        f"Each part of {section}.mix looks like {{path:a.jsonl,weight:2}}, with keys among {', '.join(allowed_keys)}. "
        f"This one is {part}.",
    )
    weight = part.get("weight", 1)
    require(type(weight) in (int, float) and weight > 0, f"A weight in {section}.mix must be above 0: {part}.")


def _source_from_mix(part: dict[str, Any]) -> DataSource:
    options: dict[str, Any] = {}
    for key, value in part.items():
        # Hydra reads a split or a column such as 2024 as a number.
        is_text = key not in ("weight", "apply_template") and value is not None
        options[key] = str(value) if is_text else value
    return DataSource(**options)
