"""An auxiliary loss: the squared error between the input of the drafter's LM head and that of the target's.

A hidden state says more about a position than the few likely tokens do, which counts most when there is little data.
"""

import logging
from dataclasses import dataclass, replace

from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common import scaling
from specalign.drafters.common.channels import channel_sizes
from specalign.drafters.common.scoring import LossOutput
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.utils.errors import require

log = logging.getLogger(__name__)

_DEFAULT_WEIGHT = 8.0


@dataclass(frozen=True)
class StateRegression:
    """Holds the loss's weight, and the typical size of each channel, by which that channel's error is divided."""

    weight: float
    channel_sizes: Tensor  # [hidden]
    head_scale: float  # the drafter's head input is this multiple of the target's

    @classmethod
    def choose(
        cls,
        weight: float | None,
        context: BuildContext,
        sample: Batch,
        width: int,
        trains_head: bool = False,
        head_scale: float = 1.0,
    ) -> "StateRegression | None":
        """Resolves the setting `state_regression` for a drafter of this `width`. Returns None if the loss is off."""
        if weight is None:
            reason = _reason_to_leave_off(context, trains_head)
            log.info("The state regression is %s.", f"off, since {reason}" if reason else "on")
            weight = 0.0 if reason else _DEFAULT_WEIGHT
        if not weight:
            return None

        sizes = channel_sizes(sample.at_labels(sample.hidden_states[FINAL_LAYER_ID]))
        require(len(sizes) == width, "state_regression needs a drafter as wide as the target's LM head. Set it to 0.")
        return cls(weight, sizes, head_scale)

    def add_to(self, output: LossOutput, batch: Batch, head_inputs: Tensor, weights: Tensor) -> LossOutput:
        """Adds the loss of `head_inputs` [depths, labels, hidden], which have these `weights` [depths, labels]."""
        target_states = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID]).float()
        errors = (head_inputs.float() / self.head_scale - target_states) / self.channel_sizes
        regression_loss = (errors.square().mean(-1) * weights).sum()

        terms = {"tokens_loss": output.loss, **output.terms, "regression": regression_loss}
        return replace(output, loss=output.loss + self.weight * regression_loss, terms=terms)


def _reason_to_leave_off(context: BuildContext, trains_head: bool) -> str | None:
    # Under another head than the target's, the same logits need other states.
    if context.start:
        return "this is a warm start"
    if trains_head:
        return "the head is trained"
    # The EAGLE-3 paper finds that regression limits what a drafter gains from much data.
    if context.num_answer_tokens >= scaling.MEDIUM_CORPUS:
        return f"the corpus has {scaling.MEDIUM_CORPUS:,} answer tokens or more"
    return None
