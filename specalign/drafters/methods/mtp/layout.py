"""Says where each family stores its MTP head, and how vLLM runs it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from specalign.target.source import ModelSource
from specalign.target.weight_files import INDEX, stored_tensors
from specalign.utils.files import read_json

_QWEN_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_EXTRA_LAYER_TYPES = ("deepseek_v3", "glm4_moe")


@dataclass(frozen=True)
class HeadLayout:
    """Maps a head's stored tensors to those of `MtpHead`."""

    prefix: str  # of every stored name
    modules: dict[str, str]  # the prefix in `MtpHead` for each prefix after `prefix`; the first that matches applies
    count_key: str  # the config key that counts the head's layers
    copies: tuple[str, ...] = ()  # stored copies of the target's embedding and LM head, which engines replace
    masks_first_embedding: bool = False  # the embedding at position 0 is replaced by zeros

    def names_among(self, names: Collection[str]) -> list[str]:
        """Returns those of a model's stored names that belong to its head."""
        copies = tuple(self.prefix + name for name in self.copies)
        return [name for name in names if name.startswith(self.prefix) and not name.startswith(copies)]

    def module_name(self, stored_name: str) -> str:
        name = stored_name.removeprefix(self.prefix)
        for stored_prefix, module_prefix in self.modules.items():
            if name.startswith(stored_prefix):
                return module_prefix + name.removeprefix(stored_prefix)
        return name


def layout_of(target: ModelSource) -> HeadLayout | None:
    """Returns None for a family whose head is not supported. Engines run each family's head with code of its own."""
    config = target.text_config
    if config.model_type in _QWEN_TYPES:
        modules = {
            "pre_fc_norm_embedding.": "embedding_norm.",
            "pre_fc_norm_hidden.": "hidden_norm.",
            "layers.0.": "layer.",
        }
        return HeadLayout("mtp.", modules, count_key="mtp_num_hidden_layers")

    if config.model_type in _EXTRA_LAYER_TYPES:
        return HeadLayout(
            prefix=f"model.layers.{config.num_hidden_layers}.",
            modules={
                "enorm.": "embedding_norm.",
                "hnorm.": "hidden_norm.",
                "eh_proj.": "fc.",
                "shared_head.norm.": "norm.",
                "": "layer.",
            },
            count_key="num_nextn_predict_layers",
            copies=("embed_tokens.", "shared_head.head."),
            masks_first_embedding=True,
        )
    return None


def unsupported_reason(target: ModelSource, holder: ModelSource) -> str | None:
    """Returns why the head of `holder` cannot be tuned for the target, or None if it can. They may be one model."""
    layout = layout_of(target)
    if layout is None:
        supported = ", ".join([*_QWEN_TYPES, *_EXTRA_LAYER_TYPES])
        return (
            f"the target is a {target.text_config.model_type} model, and the MTP heads known are those of {supported}"
        )
    if target.adapter:
        return "the target is an adapter. Merge it into its base, and give that base as mtp.model"

    num_layers = getattr(holder.text_config, layout.count_key, 1)
    names = _stored_names(holder.folder)
    if not (layout.names_among(names) if names else num_layers):
        return (
            f"{holder.name} has no MTP head ({layout.prefix}*). transformers drops it when it saves a model, so give "
            "the model that the target was tuned from as mtp.model"
        )
    if num_layers > 1:
        return f"the MTP head of {holder.name} has {num_layers} layers, and only one is supported"

    quantisations = [getattr(model.config, "quantization_config", None) for model in (target, holder)]
    if quantisations[0] != quantisations[1]:
        return f"{holder.name} is not quantised as the target is, so engines could not load its head there"
    return None


def _stored_names(folder: Path) -> Collection[str]:
    """`stage=plan` downloads the index, and no weights."""
    if (folder / INDEX).exists():
        return read_json(folder / INDEX)["weight_map"]
    return stored_tensors(folder)
