"""Fingerprints a model by its content, so that it is recognised after it has been moved or resharded."""

import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO

from specalign.utils.digests import digest
from specalign.utils.errors import UserError, first_line
from specalign.utils.files import read_json

# Config keys that say where or by which release a model was saved, and do not affect its output.
_INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "base_model_name_or_path", "peft_version"}

# Each tensor is sampled in this many evenly spaced places, from its first byte to its last.
_SAMPLES_PER_TENSOR = 4

# The length of one sample.
_SAMPLE_BYTES = 1 << 16

# A safetensors file starts with this many bytes, which give the length of the JSON header that follows.
_LENGTH_FIELD_BYTES = 8

# No more of a header is read than this, since a damaged file may claim any length.
_MAX_HEADER_BYTES = 1 << 27


def fingerprint_model(folder: Path, adapter: Path | None) -> str:
    """Returns a digest of the configs, and of samples from every tensor, of a model and its adapter."""
    configs = [_read_essential_config(folder / "config.json")]
    weight_files = sorted(folder.glob("*.safetensors"))
    if adapter:
        configs.append(_read_essential_config(adapter / "adapter_config.json"))
        weight_files.append(adapter / "adapter_model.safetensors")

    tensor_hashes: dict[str, str] = {}
    for path in weight_files:
        tensor_hashes.update(_hash_tensors(path))
    return digest([configs, tensor_hashes])


def _read_essential_config(path: Path) -> dict[str, Any]:
    """Reads a config, without the parts that can differ between two saves of the same model."""
    config = read_json(path)
    if isinstance(config.get("target_modules"), list):
        # PEFT writes this list in the arbitrary order of a set.
        config["target_modules"].sort()
    return {key: value for key, value in config.items() if key not in _INCIDENTAL_KEYS}


def _hash_tensors(path: Path) -> dict[str, str]:
    """Returns a hash for each tensor in a safetensors file, by the tensor's name."""
    try:
        with path.open("rb") as file:
            claimed_size = int.from_bytes(file.read(_LENGTH_FIELD_BYTES), "little")
            header_size = min(claimed_size, _MAX_HEADER_BYTES)
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)

            data_start = _LENGTH_FIELD_BYTES + header_size
            return {name: _hash_tensor(file, data_start, entry) for name, entry in header.items()}
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download or save it again.") from error


def _hash_tensor(file: BinaryIO, data_start: int, header_entry: dict[str, Any]) -> str:
    """Hashes a tensor's shape and a few samples of its bytes. Reading all of a large model would take minutes."""
    start, end = header_entry["data_offsets"]
    sample_size = min(_SAMPLE_BYTES, end - start)
    last_sample_offset = end - start - sample_size

    hasher = hashlib.sha256(repr(header_entry["shape"]).encode())
    for index in range(_SAMPLES_PER_TENSOR):
        offset = last_sample_offset * index // (_SAMPLES_PER_TENSOR - 1)
        file.seek(data_start + start + offset)
        hasher.update(file.read(sample_size))
    return hasher.hexdigest()
