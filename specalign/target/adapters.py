"""Checks a PEFT adapter, attaches it to its base model, and merges it into the weights."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from specalign.target.embeddings import resize_vocabulary
from specalign.target.numerics import rounding_tolerance
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line, require

# What PEFT may put between a module's name and `weight`, when it saves a whole embedding or LM head.
_PEFT_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")

# The length of the input on which the logits are compared before and after a merge.
_NUM_PROBE_TOKENS = 8


def attach_adapter(model: Any, folder: Path) -> Any:
    """Returns the PEFT model that runs `model` with the adapter in `folder`, unmerged."""
    from peft import PeftModel

    # Read the file first, since PEFT's error for a damaged one does not name it clearly.
    _read_tensor_shapes(folder)
    try:
        adapted = PeftModel.from_pretrained(model, str(folder)).eval()
    except (OSError, ValueError, KeyError, RuntimeError, ImportError) as error:
        raise UserError(f"The adapter {folder} does not load onto its base model: {first_line(error)}") from error

    require_whole_adapter(adapted, folder)
    return adapted


def require_whole_adapter(adapted: Any, folder: Path) -> None:
    """Raises `UserError` if the adapter's file lacks a LoRA tensor or has an unused one. PEFT itself only warns."""
    from peft import get_peft_model_state_dict

    stored_keys = set(_read_tensor_shapes(folder))
    expected_keys = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
    mismatched = sorted(key for key in stored_keys ^ expected_keys if "lora_" in key)
    require(
        not mismatched,
        f"The adapter {folder} has {len(mismatched)} tensor(s) missing or left over, such as {mismatched[:2]}.",
    )


def merge_adapter(model: Any, source: ModelSource, adapter: Path) -> Any:
    """Returns the base `model` with the adapter merged into its weights. A quantised one keeps the adapter's layers."""
    _require_mergeable(source, adapter)

    vocab_size = adapter_vocab_size(model, source, adapter)
    base_vocab_size = model.get_input_embeddings().num_embeddings
    if vocab_size != base_vocab_size:
        resize_vocabulary(model, rows=vocab_size, num_known=base_vocab_size)

    num_probe_tokens = min(_NUM_PROBE_TOKENS, len(source.tokenizer))
    input_ids = torch.arange(num_probe_tokens, device=model.device)[None]
    adapted = attach_adapter(model, adapter)
    if source.is_quantised:
        # Merging into quantised weights would round the adapter's changes away.
        return adapted.get_base_model()

    with torch.no_grad():
        logits_before = adapted(input_ids).logits.float()
        _untie_lm_head(model)
        merged = adapted.merge_and_unload()
        logits_after = merged(input_ids).logits.float()
        relative_change = (logits_after - logits_before).norm() / logits_before.norm()
    require(
        relative_change < rounding_tolerance(model.dtype),
        f"Merging the adapter {source.name} changes its output. Merge it yourself, and give the merged model.",
    )
    return merged


def adapter_vocab_size(model: Any, source: ModelSource, adapter: Path) -> int:
    """Returns the vocabulary size that the adapter was trained with. `model` is its base, and needs no weights."""
    shapes = _read_tensor_shapes(adapter)

    # An adapter that saved the whole embedding or LM head shows the size in that tensor's shape.
    vocabulary_modules = {model.get_input_embeddings(), model.get_output_embeddings()}
    module_names = [name for name, module in model.named_modules() if module in vocabulary_modules]
    key_suffixes = tuple(f"{name}.{wrapper}weight" for name in module_names for wrapper in _PEFT_WRAPPERS)
    for key, shape in shapes.items():
        if key.endswith(key_suffixes):
            return shape[0]

    # Otherwise any added tokens show only in the tokenizer, and their embeddings must be saved as trainable tokens.
    base_vocab_size = model.get_input_embeddings().num_embeddings
    vocab_size = max(base_vocab_size, len(source.tokenizer))
    num_added = vocab_size - base_vocab_size
    require(
        num_added == 0 or any("trainable_tokens" in key for key in shapes),
        f"The tokenizer of {source.name} adds {num_added} token(s), but the adapter stores no embeddings for them. "
        "Save it again with save_embedding_layers=True.",
    )
    return vocab_size


def _require_mergeable(source: ModelSource, adapter: Path) -> None:
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(adapter))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"PEFT cannot read the config of {source.name}: {first_line(error)}. Upgrade peft.") from error

    require(
        not config.is_prompt_learning,
        f"{source.name} is a prompt-learning adapter, which cannot be merged. Use a LoRA-style adapter.",
    )


def _untie_lm_head(model: Any) -> None:
    """Gives the LM head a copy of any matrix that it shares with the embedding, so that a merge changes only one."""
    embedding_addresses = {parameter.data_ptr() for parameter in model.get_input_embeddings().parameters()}
    for module in model.get_output_embeddings().modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.data_ptr() in embedding_addresses:
            module.weight = nn.Parameter(weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False


def _read_tensor_shapes(folder: Path) -> dict[str, list[int]]:
    """Returns the shape of each tensor in the adapter's file, by its key."""
    try:
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)}. Save or fetch it again.") from error
