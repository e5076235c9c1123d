"""Defines the fine-tuning of the multi-token-prediction (MTP) head that a target ships with.

The head is one decoder layer of the target's own kind. It reads the target's final hidden state with the next token's
embedding, and the target's LM head turns its output into the token after. Deeper in a draft it reads its own output.
So it drafts as EAGLE does, and is trained with the same training-time test.

It starts trained, so it is measured before the first step too. A checkpoint holds the head under the target's own
tensor names and dtypes. The export is a copy of the target, which an engine serves with no other model.
"""

from pathlib import Path
from typing import Any

from specalign.data.batches import Batch
from specalign.decoding.proposer import Proposer
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.autoregressive_proposer import AutoregressiveProposer
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.method import Method
from specalign.drafters.methods.mtp.export import export_target_copy, holds_same_head
from specalign.drafters.methods.mtp.layout import HeadLayout, layout_of, unsupported_reason
from specalign.drafters.methods.mtp.loss import head_loss
from specalign.drafters.methods.mtp.memory import count_weights_and_activations
from specalign.drafters.methods.mtp.model import HeadWeights, MtpHead
from specalign.drafters.methods.mtp.settings import Settings
from specalign.drafters.methods.mtp.tensors import load_into, read_head, require_matching, to_stored
from specalign.engines.registry import SupportByEngine
from specalign.engines.support import Supported, Unsupported
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError, require
from specalign.utils.files import write_tensors


class MtpMethod(Method[Settings, MtpHead]):
    """Tunes, loads and exports a target's MTP head."""

    starts_trained = True
    budget_rank = 0
    compression_unsupported_reason = "an MTP head keeps the precision of its target"

    def unsupported_reason(self, settings: Settings, target: ModelSource) -> str | None:
        holder = _holder(settings, target)
        if reason := unsupported_reason(target, holder):
            return reason

        layout = _layout(target)
        try:
            if stored := read_head(holder.folder, layout):  # `stage=plan` has no weights
                require_matching(HeadWeights(target), layout, stored, holder.folder)
        except UserError as error:
            return str(error).removesuffix(".").replace("The MTP head", "the MTP head", 1)
        return None

    def prepare(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        reason = self.unsupported_reason(settings, target)
        require(reason is None, f"No MTP head can be tuned: {reason}.")
        return (FINAL_LAYER_ID,)

    def other_models(self, settings: Settings, target: ModelSource) -> dict[str, ModelSource]:
        return {"model": _holder(settings, target)} if settings.model else {}

    def estimate_memory(self, settings: Settings, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        return count_weights_and_activations(settings, target, _layout(target))

    def warm_start_settings(
        self, settings: Settings, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        return {"model": str(start)}

    def build(self, settings: Settings, context: BuildContext) -> MtpHead:
        target = context.target
        module = MtpHead(target, _layout(target.source))
        module.settings = settings
        module.float()
        if not settings.train_experts:
            for weight in module.routed_experts():
                weight.requires_grad_(False)
                weight.data = weight.data.to(target.placement.dtype)

        folder = context.start or _holder(settings, target.source).folder
        module.start = read_head(folder, module.layout)
        load_into(module.to_empty(device=target.device), module.layout, module.start, folder)
        return module

    def loss(self, module: MtpHead, batch: Batch, context: LossContext) -> LossOutput:
        return head_loss(module, batch, context)

    def save(self, module: MtpHead, folder: Path) -> None:
        # With the target's config, a checkpoint can be given wherever a model with a head can.
        module.target.source.config.to_json_file(folder / "config.json")
        write_tensors(folder / "model.safetensors", to_stored(module, module.layout, module.start), {"format": "pt"})

    def load_proposer(self, folder: Path, target: ModelRunner) -> Proposer:
        module = MtpHead(target.head, _layout(target.source))
        stored = read_head(folder, module.layout)
        require(stored, f"{folder} has no MTP head for {target.source.name} ({module.layout.prefix}*).")

        # The router's bias is a buffer, and stays in fp32 as it does in the target.
        for weight in module.parameters():
            weight.data = weight.data.to(target.placement.dtype)
        load_into(module.to_empty(device=target.device), module.layout, stored, folder)
        target.placement.linear.pack(module.eval().requires_grad_(False))

        # The LM head's scale and cap are found by a pass that a graph could not capture.
        _ = target.head.logit_transform
        proposer = AutoregressiveProposer(module, target)
        proposer.compression_unsupported_reason = self.compression_unsupported_reason
        return proposer

    def export(self, checkpoint: Path, folder: Path, target: ModelSource) -> None:
        export_target_copy(checkpoint, folder, target, _layout(target))

    def has_same_weights(self, checkpoint: Path, folder: Path, target: ModelSource) -> bool:
        # The check by drafting would take 45 GB for the experts of DeepSeek-V3's head, in fp32.
        return holds_same_head(checkpoint, folder, _layout(target))

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        return {
            "vllm": Supported("mtp", holds_target=True),
            "sglang": Supported("EAGLE", holds_target=True),
            "llamacpp": Unsupported("it needs a GGUF of the whole target, which is not written", is_whole_method=True),
        }


def _holder(settings: Settings, target: ModelSource) -> ModelSource:
    """Returns the model whose head training starts from."""
    if settings.model is None:
        return target
    has_weights = any(target.folder.glob("*.safetensors"))  # `stage=plan` downloads none
    return ModelSource.find(settings.model, trust_remote_code=target.trust_remote_code, with_weights=has_weights)


def _layout(target: ModelSource) -> HeadLayout:
    layout = layout_of(target)
    if layout is None:
        raise UserError(f"No MTP head can be loaded: {unsupported_reason(target, target)}.")
    return layout
