"""Loads a model's weights into a transformers model."""

from typing import Any

import torch
from safetensors import SafetensorError

from specalign.target.adapters import merge_adapter
from specalign.target.layer_kinds import require_rewindable
from specalign.target.model_class import auto_class
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line, is_out_of_memory, require


def load_weights(
    source: ModelSource, device: torch.device, dtype: torch.dtype, is_strict: bool = False, config: Any = None
) -> Any:
    """Returns the frozen transformers model, with any adapter merged in.

    A missing tensor is an error. An unused one is an error only if `is_strict`, since published models often have some.
    A `config` replaces the model's own, and is not checked for whether it can decode.
    """
    if config is None:
        require_rewindable(source.name, source.config)
    model, loading_info = _from_pretrained(source, device, dtype, config)

    missing = sorted(loading_info["missing_keys"])
    require(
        not missing,
        f"{source.name} lacks {len(missing)} tensor(s), such as {missing[:3]}. Save or fetch it again.",
    )
    if is_strict:
        unused = sorted(loading_info["unexpected_keys"])
        require(
            not unused,
            f"{source.name} has {len(unused)} extra tensor(s), such as {unused[:3]}. Save or fetch it again.",
        )

    if source.adapter:
        model = merge_adapter(model, source, source.adapter)
    return model.eval().requires_grad_(False)


def _from_pretrained(
    source: ModelSource, device: torch.device, dtype: torch.dtype, config: Any
) -> tuple[Any, dict[str, Any]]:
    """Returns the base model, and transformers' lists of the tensors that were missing or unused."""
    attention_options = {}
    if getattr(source.text_config, "attn_logit_softcapping", None):
        # SDPA cannot soft-cap attention scores, and some transformers releases silently skip the cap when it is used.
        attention_options["attn_implementation"] = "eager"

    try:
        return auto_class(source.config).from_pretrained(
            source.folder,
            config=config,
            dtype=dtype,
            device_map=None if device.type == "cpu" else {"": device},
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **attention_options,
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot load {source.name}: {first_line(error)}") from error
