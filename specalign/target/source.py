"""A model's files: finding them, and telling by their content whether two models are the same."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from specalign.target.identity import ModelIdentity
from specalign.utils.errors import UserError, first_line, require
from specalign.utils.files import digest, read_json

_DOWNLOADED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")
_INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "base_model_name_or_path", "peft_version"}
_SAMPLE_BYTES = 1 << 16

log = logging.getLogger(__name__)


def locate(
    name: str, revision: str | None = None, also: Sequence[str] = (), with_weights: bool = True, subfolder: str = ""
) -> Path:
    """The folder itself, or the downloaded copy of a Hub id.

    `also` has patterns of further files to download. A `subfolder` is added to a copy that is already there.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not folder.exists()
    require(could_be_hub_id, f"{name} is not a folder. Give a model's folder, or a Hub id such as ORG/NAME.")
    try:
        wanted, ignored = [*_DOWNLOADED, *also], ["*/*", "consolidated*"]
        if subfolder:
            wanted, ignored = [f"{subfolder}/*"], []
        ignored += [] if with_weights else ["*.safetensors"]
        return _download(name, revision, allow_patterns=wanted, ignore_patterns=ignored)
    except Exception as error:  # the Hub client raises whatever its HTTP library does
        raise UserError(_why_not_supplied(name, revision, error)) from error


def _download(name: str, revision: str | None, **patterns: Any) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, **patterns))
    except Exception as error:
        # A mirror may name a commit that it does not hold. transformers asks for single files, and never notices.
        if not any(response.status_code == 404 and "/tree/" in str(response.url) for response in _responses(error)):
            raise
    commit = Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    log.info("The Hub cannot list the commit that it names for %s. Using %s, whose files it serves.", name, commit)
    return Path(snapshot_download(name, revision=commit, **patterns))


def _responses(error: BaseException) -> list[Any]:
    found = [getattr(cause, "response", None) for cause in (error, error.__cause__)]
    return [response for response in found if response is not None]


def _why_not_supplied(name: str, revision: str | None, error: BaseException) -> str:
    causes = [error, error.__cause__]
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hub, and then run `hf auth login`."
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in causes):
        return f"{name} has no revision {revision}. Give a branch, a tag or a commit of it, or none."
    if any(response.status_code in (401, 403, 404) for response in _responses(error)):
        return (
            f"{name} is not a folder, and the Hub has no such model for you. Check the spelling; if it is private, "
            "run `hf auth login`."
        )
    if isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        return (
            f"{name} is not a folder and is not downloaded, and {cause}. Check the network, or run stage=download "
            "where there is one and share its Hugging Face cache."
        )
    return (
        f"{name} is not a folder, and the Hub did not supply it: {first_line(error)}\nCheck the network and the disk."
    )


def hub_revision(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None


@dataclass(frozen=True)
class ModelSource:
    """All that is known about a model without loading its weights."""

    name: str
    folder: Path  # the full model; for an adapter, its base
    adapter: Path | None = None
    trust_remote_code: bool = False

    @classmethod
    def find(
        cls, name: str, revision: str | None = None, trust_remote_code: bool = False, with_weights: bool = True
    ) -> "ModelSource":
        code = ["*.py"] * trust_remote_code
        folder, adapter = locate(name, revision, code, with_weights), None
        name = str(folder) if Path(name).expanduser().is_dir() else name
        if (folder / "adapter_config.json").exists():
            adapter, settings = folder, read_json(folder / "adapter_config.json")
            require(
                not with_weights or (adapter / "adapter_model.safetensors").exists(),
                f"{name} has no adapter_model.safetensors. Pickled weights are not read; save it as safetensors.",
            )
            base = settings.get("base_model_name_or_path")
            require(base, f"{name} does not name its base model. Set base_model_name_or_path in adapter_config.json.")
            try:
                folder = locate(str(base), settings.get("revision"), code, with_weights)
            except UserError as error:
                where = "base_model_name_or_path in its adapter_config.json"
                raise UserError(f"The base model of the adapter {name} ({where}) is missing: {error}") from error
        require((folder / "config.json").exists(), f"{name} has no config.json, so it is not a transformers model.")
        require(
            not with_weights or any(folder.glob("*.safetensors")),
            f"{name} has no *.safetensors weights. Pickled weights are not read; convert them to safetensors.",
        )
        return cls(name, folder, adapter, trust_remote_code)

    @functools.cached_property
    def config(self) -> Any:
        try:
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # config classes validate with their own error types
            raise UserError(
                f"transformers cannot read the config of {self.name}: {first_line(error)}\n"
                "Upgrade transformers, or set target.trust_remote_code=true if the model brings code that you trust."
            ) from error

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def is_quantised(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def tokenizer_folder(self) -> Path:
        folder = self._folder_with(*_TOKENIZER_FILES)
        if folder is None:
            raise UserError(f"{self.name} has no tokenizer files. Save its tokenizer into the same folder.")
        return folder

    @functools.cached_property
    def tokenizer(self) -> Any:
        folder = self.tokenizer_folder
        options = {"config": self.config, "trust_remote_code": self.trust_remote_code}
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"Cannot load the tokenizer of {self.name}: {first_line(error)}") from error
        if self.adapter and (template := self.adapter / "chat_template.jinja").exists():
            tokenizer.chat_template = template.read_text(encoding="utf-8")
        return tokenizer

    @functools.cached_property
    def tokenizer_kind(self) -> str:
        """One of sentencepiece, byte-level and other. The file that tells is large, so it is read once."""
        folder = self.tokenizer_folder
        if not (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists():
            return "sentencepiece"
        layout = read_json(folder / "tokenizer.json")
        is_byte_level = layout["model"].get("type") == "BPE" and "ByteLevel" in json.dumps(layout["decoder"])
        return "byte-level" if is_byte_level else "other"

    @functools.cached_property
    def generation_config(self) -> Any:
        folder = self._folder_with("generation_config.json")
        return GenerationConfig.from_pretrained(folder) if folder else GenerationConfig.from_model_config(self.config)

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens at which transformers' `generate` stops, and an adapter's own end token."""
        eos = self.generation_config.eos_token_id
        ids = list(eos) if isinstance(eos, list | tuple) else [eos]
        # Saving an adapter writes no generation config, so a new end token shows only in its tokenizer.
        if self.adapter and self._folder_with(*_TOKENIZER_FILES) == self.adapter:
            ids.append(self.tokenizer.eos_token_id)
        return frozenset(token for token in ids if token is not None)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the config and of samples from every tensor. Moving or resharding a model keeps it."""
        configs = [read_json(self.folder / "config.json")]
        files = sorted(self.folder.glob("*.safetensors"))
        if self.adapter:
            configs.append(read_json(self.adapter / "adapter_config.json"))
            files.append(self.adapter / "adapter_model.safetensors")
        for config in configs:
            # PEFT writes its module lists in the order of a set.
            if isinstance(config.get("target_modules"), list):
                config["target_modules"].sort()
        tensors = {name: sample for file in files for name, sample in _tensor_samples(file).items()}
        return digest([[{k: v for k, v in config.items() if k not in _INCIDENTAL_KEYS} for config in configs], tensors])

    @property
    def revision(self) -> str | None:
        """The commit of a model that came from the Hub."""
        folder = self.adapter or self.folder
        return hub_revision(folder) if self.name != str(folder) else None

    def identity(self) -> ModelIdentity:
        return ModelIdentity(model=self.name, revision=self.revision, fingerprint=self.fingerprint)

    def _folder_with(self, *names: str) -> Path | None:
        folders = [self.adapter, self.folder] if self.adapter else [self.folder]
        return next((folder for folder in folders if any((folder / name).exists() for name in names)), None)


def _tensor_samples(path: Path) -> dict[str, str]:
    samples = {}
    try:
        with path.open("rb") as file:
            header_size = min(int.from_bytes(file.read(8), "little"), 1 << 27)
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                size = min(_SAMPLE_BYTES, end - start)
                sample = hashlib.sha256(repr(entry["shape"]).encode())
                for third in range(4):
                    file.seek(8 + header_size + start + (end - start - size) * third // 3)
                    sample.update(file.read(size))
                samples[name] = sample.hexdigest()
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download or save it again.") from error
    return samples
