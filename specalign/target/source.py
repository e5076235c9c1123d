"""Finds a model's files, and reads its config, tokenizer and stop tokens from them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from specalign.target import hub
from specalign.target.fingerprint import fingerprint_model
from specalign.target.identity import ModelIdentity
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import read_json

# A folder has a tokenizer if it has any of these files.
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


@dataclass(frozen=True)
class ModelSource:
    """Describes a model on disk, with all that can be known about it without loading its weights."""

    name: str  # a Hub id, or an absolute path
    folder: Path  # the full model; for an adapter, its base model
    adapter: Path | None = None  # the folder of a PEFT adapter
    trust_remote_code: bool = False

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, trust_remote_code: bool = False, with_weights: bool = True
    ) -> "ModelSource":
        """Finds a model or an adapter by its folder or Hub id, and downloads what is missing.

        An adapter's base model is found too. Unless `with_weights`, weights are neither downloaded nor required.
        """
        code_patterns = ["*.py"] if trust_remote_code else []
        folder = hub.locate(name, revision, also=code_patterns, with_weights=with_weights)
        if Path(name).expanduser().is_dir():
            name = str(folder)

        adapter = None
        if (folder / "adapter_config.json").exists():
            adapter = folder
            folder = _locate_base_model(name, adapter, code_patterns, with_weights)

        require((folder / "config.json").exists(), f"{name} has no config.json, so it is not a transformers model.")
        if with_weights:
            require(
                any(folder.glob("*.safetensors")),
                f"{name} has no *.safetensors weights. Pickled weights are not read; convert them to safetensors.",
            )
        return cls(name=name, folder=folder, adapter=adapter, trust_remote_code=trust_remote_code)

    @functools.cached_property
    def config(self) -> Any:
        """The model's transformers config."""
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # config classes raise many types of validation error
            raise UserError(
                f"transformers cannot read the config of {self.name}: {first_line(error)}\n"
                "Upgrade transformers, or set target.trust_remote_code=true if the model brings code that you trust."
            ) from error

    @property
    def text_config(self) -> Any:
        """The config of the text decoder, which is `config` itself unless the model is multimodal."""
        return self.config.get_text_config(decoder=True)

    @property
    def is_quantised(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def tokenizer_folder(self) -> Path:
        """The adapter's folder if that has a tokenizer, and otherwise the model's."""
        folder = self._first_folder_with(*TOKENIZER_FILES)
        if folder is None:
            raise UserError(f"{self.name} has no tokenizer files. Save its tokenizer into the same folder.")
        return folder

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer. An adapter's chat template replaces the base model's."""
        folder = self.tokenizer_folder
        config = self.config  # read outside the `try`, so that a bad config is not blamed on the tokenizer
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"Cannot load the tokenizer of {self.name}: {first_line(error)}") from error

        # A vision model may keep its template only in this file, which transformers reads for processors alone.
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        if self.adapter:
            template_path = self.adapter / "chat_template.jinja"
            if template_path.exists():
                tokenizer.chat_template = template_path.read_text(encoding="utf-8")
        return tokenizer

    @functools.cached_property
    def tokenizer_kind(self) -> str:
        """One of `sentencepiece`, `byte-level` and `other`. It is cached, because tokenizer.json is large."""
        folder = self.tokenizer_folder
        if not (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists():
            return "sentencepiece"

        definition = read_json(folder / "tokenizer.json")
        is_bpe = definition["model"].get("type") == "BPE"
        if is_bpe and "ByteLevel" in json.dumps(definition["decoder"]):
            return "byte-level"
        return "other"

    @functools.cached_property
    def generation_config(self) -> Any:
        """The saved generation config, or the one that transformers derives from `config` if none is saved."""
        folder = self._first_folder_with("generation_config.json")
        if folder is None:
            return GenerationConfig.from_model_config(self.config)
        return GenerationConfig.from_pretrained(folder)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which transformers' `generate` stops, and the EOS token of an adapter's tokenizer."""
        eos = self.generation_config.eos_token_id
        token_ids = list(eos) if isinstance(eos, list | tuple) else [eos]

        # Saving an adapter writes no generation config, so a new EOS token shows only in its tokenizer.
        if self.adapter and self._first_folder_with(*TOKENIZER_FILES) == self.adapter:
            token_ids.append(self.tokenizer.eos_token_id)

        return frozenset(token_id for token_id in token_ids if token_id is not None)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the model's content. Moving or resharding the model does not change it."""
        return fingerprint_model(self.folder, self.adapter)

    @property
    def revision(self) -> str | None:
        """The commit of a model that was named by its Hub id, or None for one that was named by its folder."""
        folder = self.adapter or self.folder
        if self.name == str(folder):
            return None
        return hub.hub_revision(folder)

    def identity(self) -> ModelIdentity:
        """Returns the record by which a manifest refers to this model."""
        return ModelIdentity(model=self.name, revision=self.revision, fingerprint=self.fingerprint)

    def _first_folder_with(self, *file_names: str) -> Path | None:
        """Returns the adapter's folder, or failing that the model's, if it has any of these files."""
        for folder in (self.adapter, self.folder):
            if folder is not None and any((folder / file_name).exists() for file_name in file_names):
                return folder
        return None


def _locate_base_model(name: str, adapter: Path, code_patterns: list[str], with_weights: bool) -> Path:
    """Checks the files of the adapter called `name`, and returns the folder of the base model that it names."""
    adapter_config = read_json(adapter / "adapter_config.json")
    if with_weights:
        require(
            (adapter / "adapter_model.safetensors").exists(),
            f"{name} has no adapter_model.safetensors. Pickled weights are not read; save it as safetensors.",
        )

    base_name = adapter_config.get("base_model_name_or_path")
    require(base_name, f"{name} does not name its base model. Set base_model_name_or_path in adapter_config.json.")

    try:
        return hub.locate(str(base_name), adapter_config.get("revision"), also=code_patterns, with_weights=with_weights)
    except UserError as error:
        raise UserError(
            f"The base model of the adapter {name} (base_model_name_or_path in its adapter_config.json) "
            f"is missing: {error}"
        ) from error
