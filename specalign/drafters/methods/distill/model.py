"""The draft model with a LoRA adapter."""

import functools
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners import lora
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specalign.drafters.common.alignment import VocabularyAlignment
from specalign.drafters.formats.manifest import ADAPTER
from specalign.drafters.methods.distill.settings import Settings
from specalign.drafters.module import BuildContext, DrafterModule, MemoryEstimate
from specalign.kernels.vocabulary_loss import Projection
from specalign.target import probes
from specalign.target.architecture import require_attention_only
from specalign.target.head import TargetHead
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.loading import require_whole_adapter
from specalign.target.runner import NO_POSITIONS, ModelRunner
from specalign.target.sizes import count_weights, head_shape, skeleton
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require
from specalign.utils.files import read_json

log = logging.getLogger(__name__)

BASE_FILE = "base.json"


class LoraDraft(DrafterModule):
    def __init__(self, settings: Settings, source: ModelSource, target: TargetHead) -> None:
        super().__init__()
        self.settings, self.source = settings, source
        self.alignment = VocabularyAlignment.between(target.source, source, target.vocab_size)
        model = self.alignment.load(source, target.device, target.placement.dtype)
        self.draft = ModelRunner(model, source, target.placement)
        self.max_length = self.draft.context_length
        self._transform = self.draft.head.logit_transform
        self.adapted = get_peft_model(model, _lora_config(settings, model, self.alignment.added))
        for layer in self.draft.layers.modules():
            if isinstance(layer, lora.Linear):
                layer.forward = functools.partial(_lora_forward, layer)

    def train(self, mode: bool = True) -> "LoraDraft":
        # The draft's own dropout stays off, so it trains on the logits that it will draft with.
        return super().train(False)

    def forward(self, input_ids: Tensor, positions: Tensor | None = None) -> Tensor:
        return self.draft(
            input_ids, aux_layer_ids=[FINAL_LAYER_ID], logits_at=NO_POSITIONS, positions=positions
        ).hidden_states[FINAL_LAYER_ID]

    def recomputable(self) -> nn.ModuleList:
        return self.draft.layers

    def require_packing(self) -> None:
        probes.require_packing(self.draft)

    def projection(self) -> Projection:
        head = self.draft.model.get_output_embeddings()
        if type(head) is nn.Linear:
            return Projection.linear(head, then=self._transform)
        # PEFT has wrapped it, to train the rows of added tokens.
        return Projection(lambda states, *_: self._transform(head(states)), list(head.parameters()), is_by_row=False)


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """PEFT's result, but scaled at the adapter's rank and added within the product, not in passes of their own."""
    y, down, up = layer.base_layer(x), layer.lora_A["default"], layer.lora_B["default"].weight
    narrow = down(x.to(up.dtype)).flatten(0, -2) * layer.scaling["default"]
    return torch.addmm(y.flatten(0, -2).to(narrow.dtype), narrow, up.T).view_as(y).to(y.dtype)


def _lora_config(settings: Settings, model: nn.Module, added: list[int]) -> Any:
    ends = _ends(model)
    if added:
        log.info("The target has %d token(s) that the draft lacks; their embeddings are trained too.", len(added))
    tied = len(ends) == 2 and ends[0][1].weight is ends[1][1].weight
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules="all-linear" if settings.modules == ["all-linear"] else list(settings.modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=(added if tied else {name: added for name, _ in ends}) if added else None,
    )


def _ends(model: Any) -> list[tuple[str, Any]]:
    """The embedding and the head, with their names."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return [(name, module) for name, module in model.named_modules() if module in ends]


def prepare(settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
    if draft is None:
        raise UserError("distill needs a small model to train. Set draft.model, or draft.num_layers to make one.")
    require(
        draft.adapter is None,
        f"The draft {draft.name} is an adapter, and a new one cannot be stacked on it. Merge it into its base first.",
    )
    require(not draft.is_quantised, f"The draft {draft.name} is quantised, so an adapter cannot be merged into it.")
    require_attention_only(draft.name, draft.config)
    VocabularyAlignment.between(target, draft, target.text_config.vocab_size)
    if settings.modules != ["all-linear"]:
        names = _linear_layers(draft)
        for wanted in settings.modules:
            require(
                any(_is_named(name, wanted) for name in names),
                f"distill.modules names {wanted}, which is no linear layer inside {draft.name}. It has: "
                f"{', '.join(sorted({name.rpartition('.')[2] for name in names}))}.",
            )
    return ()


def _linear_layers(draft: ModelSource) -> dict[str, torch.Size]:
    model = skeleton(draft)
    linear = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    return {name: layer.weight.shape for name, layer in linear.items() if layer is not model.get_output_embeddings()}


def _is_named(path: str, wanted: str) -> bool:
    return wanted in (path, "all-linear") or path.endswith(f".{wanted}")


def memory_estimate(settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
    assert draft is not None  # `prepare` has checked
    layers, total, config = _linear_layers(draft), count_weights(draft).total, draft.text_config
    adapted = [shape for name, shape in layers.items() if any(_is_named(name, w) for w in settings.modules)]
    trained = settings.rank * sum(map(sum, adapted))
    # Each linear layer's input and output are kept, and little else.
    activations = sum(map(sum, layers.values()))
    recomputable = activations - activations // config.num_hidden_layers - config.num_hidden_layers * config.hidden_size
    vocab_size = target.text_config.vocab_size
    return MemoryEstimate(
        trained, total + trained, trained, total + 2 * trained, total, vocab_size, activations, recomputable
    )


def _adapter_in(folder: Path) -> Path:
    return folder / ADAPTER if (folder / ADAPTER).is_dir() else folder


def adopt(settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None) -> dict[str, Any]:
    base, lora_config = (read_json(_adapter_in(start) / name) for name in (BASE_FILE, "adapter_config.json"))
    # A plan has no weights to compare.
    if draft is None or (any(draft.folder.glob("*.safetensors")) and draft.fingerprint != base["fingerprint"]):
        raise UserError(f"{start} is an adapter for {base['model']}. Give that model, unchanged, as draft.model.")
    require(
        base["alignment"] == asdict(VocabularyAlignment.between(target, draft, head_shape(target)[0])),
        f"{start} was trained for a target with another vocabulary. Start from the draft itself.",
    )
    return {
        "rank": lora_config["r"],
        "alpha": lora_config["lora_alpha"],
        "modules": sorted(lora_config["target_modules"]),
    }


def build(settings: Settings, setup: BuildContext) -> LoraDraft:
    assert setup.draft is not None  # `prepare` has checked
    module = LoraDraft(settings, setup.draft, setup.target)
    if setup.start:
        folder = _adapter_in(setup.start)
        require_whole_adapter(module.adapted, folder)
        set_peft_model_state_dict(module.adapted, load_file(folder / "adapter_model.safetensors"))
    return module
