"""Reads a model's weights, with any adapter merged in."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoModelForCausalLM

from specalign.distributed.process_group import ProcessGroup
from specalign.kernels.linear import LinearPath, choose_linear_path
from specalign.target.architecture import require_attention_only
from specalign.target.settings import DTYPES, LAYER_KERNELS
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, first_line, is_out_of_memory, require, require_choice


@dataclass(frozen=True)
class Placement:
    """Where and how a model computes. A drafter shares its target's."""

    device: torch.device
    dtype: torch.dtype
    linear: LinearPath
    layer_kernel: str  # as requested; what a model can have shows once it is loaded
    sharded_over: ProcessGroup | None = None  # for the target alone

    @classmethod
    def choose(
        cls, source: ModelSource, device: str = "auto", dtype: str = "auto", linear: str = "auto", layers: str = "auto"
    ) -> "Placement":
        require_choice("target.dtype", dtype, DTYPES)
        require_choice("target.layer_kernel", layers, LAYER_KERNELS)
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        require_choice("target.device", device, ["cpu", *_cuda_devices()])
        if device == "cuda":
            device = f"cuda:{torch.cuda.current_device()}"
        if dtype == "auto":
            chosen = torch.float32 if device == "cpu" else stored_dtype(source)
        else:
            chosen = getattr(torch, dtype)
        return cls(torch.device(device), chosen, choose_linear_path(linear, torch.device(device), chosen), layers)

    def sharded(self, process_group: ProcessGroup) -> "Placement":
        return replace(self, linear=LinearPath("stock", "the target is sharded"), sharded_over=process_group)


def _cuda_devices() -> list[str]:
    numbered = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cuda", *numbered] if numbered else []


def stored_dtype(source: ModelSource) -> torch.dtype:
    dtype = source.config.dtype
    return dtype if isinstance(dtype, torch.dtype) else torch.float32


def load_weights(source: ModelSource, device: torch.device, dtype: torch.dtype, is_strict: bool = False) -> Any:
    """The frozen transformers model. Published ones often hold unused tensors, so only `is_strict` refuses those."""
    require_attention_only(source.name, source.config)
    # SDPA has no soft-capping of attention scores; some transformers releases drop it there without a word.
    soft_capped = getattr(source.text_config, "attn_logit_softcapping", None)
    try:
        model, info = AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=dtype,
            device_map=None if device.type == "cpu" else {"": device},
            use_safetensors=True,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **({"attn_implementation": "eager"} if soft_capped else {}),
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"Cannot load {source.name}: {first_line(error)}") from error
    missing = sorted(info["missing_keys"])
    require(
        not missing, f"{source.name} lacks {len(missing)} tensor(s), such as {missing[:3]}. Save or fetch it again."
    )
    extra = sorted(info["unexpected_keys"]) if is_strict else []
    require(not extra, f"{source.name} has {len(extra)} extra tensor(s), such as {extra[:3]}. Save or fetch it again.")
    if source.adapter:
        model = _merge_adapter(model, source, source.adapter)
    return model.eval().requires_grad_(False)


def read_embedding(source: ModelSource) -> torch.Tensor | None:
    """From the files, without loading the model. None if it goes by an unusual name, or an adapter may change it."""
    for path in () if source.adapter else sorted(source.folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                is_embedding = name.endswith("embed_tokens.weight")
                if is_embedding and file.get_slice(name).get_shape()[0] == source.text_config.vocab_size:
                    return file.get_tensor(name)
    return None


def attach_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    _adapter_shapes(folder)  # names an unreadable file better than PEFT does
    try:
        adapted = PeftModel.from_pretrained(model, str(folder)).eval()
    except (OSError, ValueError, KeyError, RuntimeError, ImportError) as error:
        raise UserError(f"The adapter {folder} does not load onto its base model: {first_line(error)}") from error
    require_whole_adapter(adapted, folder)
    return adapted


def require_whole_adapter(adapted: Any, folder: Path) -> None:
    """PEFT only warns about a tensor that is missing or left over."""
    from peft import get_peft_model_state_dict

    stored, expected = (
        set(_adapter_shapes(folder)),
        set(get_peft_model_state_dict(adapted, save_embedding_layers=False)),
    )
    odd = sorted(key for key in stored ^ expected if "lora_" in key)
    require(not odd, f"The adapter {folder} has {len(odd)} tensor(s) missing or left over, such as {odd[:2]}.")


def _adapter_shapes(folder: Path) -> dict[str, list[int]]:
    try:
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in list(file.keys())}
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read the adapter in {folder}: {first_line(error)}. Save or fetch it again.") from error


def _merge_adapter(model: Any, source: ModelSource, adapter: Path) -> Any:
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(adapter))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"PEFT cannot read the config of {source.name}: {first_line(error)}. Upgrade peft.") from error
    require(
        not config.is_prompt_learning,
        f"{source.name} is a prompt-learning adapter, which cannot be merged. Use a LoRA-style adapter.",
    )
    rows, base_rows = adapter_rows(model, source, adapter), model.get_input_embeddings().num_embeddings
    if rows != base_rows:
        resize_vocabulary(model, rows, base_rows)
    probe = torch.arange(min(8, len(source.tokenizer)), device=model.device)[None]
    adapted = attach_adapter(model, adapter)
    if source.is_quantised:
        # Merging would round the adapter away.
        return adapted.get_base_model()
    with torch.no_grad():
        before = adapted(probe).logits.float()
        _untie_head(model)
        merged = adapted.merge_and_unload()
        drift = (merged(probe).logits.float() - before).norm() / before.norm()
    require(
        drift < rounding_tolerance(model.dtype),
        f"Merging the adapter {source.name} changes its output. Merge it yourself, and give the merged model.",
    )
    return merged


def rounding_tolerance(dtype: torch.dtype) -> float:
    """The relative difference between two sets of logits that rounding alone stays well below."""
    return 0.1 if dtype.itemsize == 2 else 1e-3


def _untie_head(model: Any) -> None:
    """Merging into a matrix that the embedding and the head share would change both."""
    shared = {parameter.data_ptr() for parameter in model.get_input_embeddings().parameters()}
    for module in model.get_output_embeddings().modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.data_ptr() in shared:
            module.weight = nn.Parameter(weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False


def adapter_rows(model: Any, source: ModelSource, adapter: Path) -> int:
    """How many token rows the adapter was trained with. `model` is its base, and may have no weights."""
    shapes = _adapter_shapes(adapter)
    ends = {model.get_input_embeddings(), model.get_output_embeddings()}
    names = [name for name, module in model.named_modules() if module in ends]
    suffixes = tuple(
        f"{name}.{wrapper}weight" for name in names for wrapper in ("", "base_layer.", "token_adapter.base_layer.")
    )
    saved_rows = [shape[0] for key, shape in shapes.items() if key.endswith(suffixes)]
    base_rows = model.get_input_embeddings().num_embeddings
    rows = saved_rows[0] if saved_rows else max(base_rows, len(source.tokenizer))
    require(
        rows == base_rows or saved_rows or any("trainable_tokens" in key for key in shapes),
        f"The tokenizer of {source.name} adds {rows - base_rows} token(s), but the adapter stores no embeddings for "
        "them. Save it again with save_embedding_layers=True.",
    )
    return rows


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int, num_known: int) -> None:
    """Rows that did not exist become the mean of the first `num_known`, so the result is the same on every load."""
    old_rows = model.get_input_embeddings().num_embeddings
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[old_rows:] = parameter[: min(num_known, old_rows)].mean(0)
