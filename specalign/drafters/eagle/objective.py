"""EAGLE-3's training-time test, and EAGLE-1's feature regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.base import LossContext, Outcome
from specalign.drafters.eagle.model import Eagle, Eagle3
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.model import FINAL


class UnrolledAttention:
    """Lets every row draft a chain at once. Row t sees rows up to t from the first step, and itself from the rest.

    Later steps may leave out the first rows.
    """

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        group, num_rows = queries.shape[1] // keys.shape[1], queries.shape[2]
        self.keys.append(keys.repeat_interleave(group, dim=1))
        self.values.append(values.repeat_interleave(group, dim=1))
        if len(self.keys) == 1:
            return F.scaled_dot_product_attention(queries, self.keys[0], self.values[0], is_causal=True)
        length = self.keys[0].shape[2]
        queries = queries * queries.shape[-1] ** -0.5
        future = torch.ones(num_rows, length, dtype=torch.bool, device=queries.device).triu(length - num_rows + 1)
        context = (queries @ self.keys[0].mT).masked_fill(future, -torch.inf)
        own = [(queries * step).sum(-1, keepdim=True) for step in self.keys[1:]]
        weights = torch.cat([context, *own], dim=-1).softmax(-1)
        attended = weights[..., :length] @ self.values[0]
        for index, step in enumerate(self.values[1:]):
            attended = attended + weights[..., length + index, None] * step
        return attended


def unroll(module: Eagle, states: Tensor, input_ids: Tensor, num_steps: int, first_row: int = 0) -> list[Tensor]:
    """The output [batch, rows, width] of each step s, in which row t reads token t + s + 1 at position t + s.

    Rows before `first_row` serve only as context: they skip the later steps, and their outputs are zero.
    """
    attend, outputs = UnrolledAttention(), []
    rows = torch.arange(input_ids.shape[1], device=input_ids.device)
    for step in range(num_steps):
        # Tokens wrap around only in rows whose guess lies past the end and has no label.
        states = module(states, input_ids.roll(-step - 1, dims=1)[:, rows], rows + step, attend)
        if step == 0:
            states, rows = states[:, first_row:], rows[first_row:]
        outputs.append(F.pad(states, (0, 0, first_row, 0)))
    return outputs


def objective(module: Eagle, batch: Batch, context: LossContext) -> Outcome:
    settings, is_eagle3 = module.settings, isinstance(module, Eagle3)
    num_trained = settings.unroll_steps if is_eagle3 else 1
    num_steps = max(num_trained, context.min_depth)
    first = module.first_state(batch.features).float()
    if module.training and not is_eagle3:
        first = first + settings.feature_noise * (2 * torch.rand_like(first) - 1)
    outputs = unroll(module, first, batch.input_ids, num_steps, max(0, int(batch.label_positions.min()) - num_steps))
    states = torch.stack([batch.at_labels(output, step + 1) for step, output in enumerate(outputs)])
    weights = batch.depth_weights([settings.decay**step * (step < num_trained) for step in range(num_steps)])
    parameters = [*module.norm.parameters(), *module.lm_head.parameters()] if isinstance(module, Eagle3) else []
    projection = Projection(lambda rows, _: module.logits(rows), parameters, module.token_ids)
    kl, ranks = context.kl_to_target(batch, states, weights, projection)
    if is_eagle3:
        return Outcome(kl, ranks)
    errors = F.smooth_l1_loss(states[0].float(), batch.at_labels(batch.features[FINAL]).float(), reduction="none")
    regression = (errors.mean(-1) * weights[0]).sum()
    return Outcome(kl + settings.regression_weight * regression, ranks, {"kl": kl, "regression": regression})
