"""Writes a copy of the target that has the tuned head. Only the shards in which the head changes take new space."""

import logging
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from specalign.drafters.methods.mtp.layout import HeadLayout
from specalign.drafters.methods.mtp.tensors import read_head
from specalign.target.source import ModelSource
from specalign.target.weight_files import INDEX, stored_tensors
from specalign.utils.files import read_json, write_json, write_tensors

log = logging.getLogger(__name__)

# What an engine reads beside the weights, and the licence. A user's own files there must not be pushed.
_COPIED_PATTERNS = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "*processor_config.json",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
    "*.tiktoken",
    "chat_template.*",
    "LICENSE*",
    "NOTICE*",
)
_CODE_PATTERNS = ("configuration_*.py", "modeling_*.py", "tokenization_*.py")  # that a config's `auto_map` names
_WHOLE_MODEL = "model.safetensors"


def export_target_copy(checkpoint: Path, folder: Path, target: ModelSource, layout: HeadLayout) -> None:
    for pattern in (*_COPIED_PATTERNS, *_CODE_PATTERNS):
        for path in target.folder.glob(pattern):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)

    tuned = read_head(checkpoint, layout)
    shipped = read_head(target.folder, layout)
    changed = {name: tensor for name, tensor in tuned.items() if not _is_same(tensor, shipped.get(name))}
    # The target's own head may be laid out differently from the one that was tuned.
    dropped = shipped.keys() - tuned.keys()

    stored = stored_tensors(target.folder)
    file_names = {name: tensor.path.name for name, tensor in stored.items() if name not in dropped}
    added = changed.keys() - stored.keys()
    file_names |= dict.fromkeys(added, "model-mtp.safetensors")

    rewritten = {stored[name].path for name in (changed.keys() | dropped) - added}
    needs_new_index = bool(added or dropped)
    for path in sorted({tensor.path for tensor in stored.values()}):
        # transformers ignores the index if a file has the name of a whole model.
        name = "model-target.safetensors" if needs_new_index and path.name == _WHOLE_MODEL else path.name
        file_names |= {key: name for key, file_name in file_names.items() if file_name == path.name}
        if path in rewritten:
            _rewrite_shard(path, folder / name, changed, dropped)
        else:
            _link_shard(path, folder / name)

    if added:
        write_tensors(folder / "model-mtp.safetensors", {name: changed[name] for name in added}, {"format": "pt"})
    if needs_new_index:
        total_size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": file_names})
    _declare_head(folder / "config.json", layout)

    if any(path.is_symlink() for path in folder.iterdir()):
        log.warning(
            "The export cannot share files with %s, so it has symbolic links to them. Copy it with `cp -rL`.",
            target.folder,
        )


def holds_same_head(checkpoint: Path, folder: Path, layout: HeadLayout) -> bool:
    tuned = read_head(checkpoint, layout)
    exported = read_head(folder, layout)
    return tuned.keys() == exported.keys() and all(_is_same(tensor, exported[name]) for name, tensor in tuned.items())


def _is_same(tensor: Tensor, other: Tensor | None) -> bool:
    if other is None or other.dtype != tensor.dtype:
        return False
    return torch.equal(tensor.view(torch.uint8), other.view(torch.uint8))


def _rewrite_shard(source: Path, destination: Path, changed: dict[str, Tensor], dropped: set[str]) -> None:
    with safe_open(source, "pt") as file:
        metadata = file.metadata() or {"format": "pt"}
    tensors = {name: changed.get(name, tensor) for name, tensor in load_file(source).items() if name not in dropped}
    write_tensors(destination, tensors, metadata)


def _link_shard(source: Path, destination: Path) -> None:
    """Makes a hard link, which outlives the target's folder. Only a symbolic one can cross file systems."""
    try:
        destination.hardlink_to(source.resolve())
    except OSError:
        destination.symlink_to(source.resolve())


def _declare_head(config_path: Path, layout: HeadLayout) -> None:
    """Engines read the number of the head's layers from the config, and a fine-tuned target's may lack it."""
    config = read_json(config_path)
    text_config = config.get("text_config") or config
    if text_config.get(layout.count_key) != 1:
        text_config[layout.count_key] = 1
        write_json(config_path, config)
