"""EAGLE-3's training-time test, and EAGLE-1's feature regression."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specalign.data.batches import Batch
from specalign.drafters.base import LossContext, Outcome
from specalign.drafters.eagle.model import Eagle, Eagle3
from specalign.drafters.eagle.unrolled_attention import UnrolledAttention
from specalign.kernels.vocabulary_loss import Projection
from specalign.target.model import FINAL


def unroll(module: Eagle, states: Tensor, batch: Batch, num_steps: int) -> list[Tensor]:
    """The output [lines, rows, width] of each step s, in which row t reads token t + s + 1 at position t + s.

    Rows too early to reach a label serve only as context: they skip the later steps, and their outputs are zero.
    """
    first_row = max(0, int(batch.label_columns.min()) - num_steps)
    attend, outputs, ids = UnrolledAttention(batch.positions), [], batch.input_ids
    rows = torch.arange(ids.shape[1], device=ids.device)
    is_read = torch.zeros_like(ids, dtype=torch.bool)
    for back in range(1, num_steps + 1):
        is_read[batch.before_labels(back)] = True
    for step in range(num_steps):
        wanted = is_read[:, rows].nonzero(as_tuple=True)
        positions = rows if batch.positions is None else batch.positions[:, rows]
        # A row reads a token from beyond its own text only if its guess lies past the end and has no label.
        states = module(states, ids.roll(-step - 1, dims=1)[:, rows], positions + step, attend, wanted)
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
        first = first + settings.feature_noise * (2 * batch.uniforms(first.shape[-1], context.seed) - 1)
    outputs = unroll(module, first, batch, num_steps)
    states = torch.stack([batch.at_labels(output, step + 1) for step, output in enumerate(outputs)])
    weights = batch.depth_weights([settings.decay**step * (step < num_trained) for step in range(num_steps)])
    parameters = [parameter for part in module.head() for parameter in part.parameters()]
    projection = Projection(lambda rows, _: module.logits(rows), parameters, module.token_ids)
    kl, ranks = context.kl_to_target(batch, states, weights, projection)
    if is_eagle3:
        return Outcome(kl, ranks)
    errors = F.smooth_l1_loss(states[0].float(), batch.at_labels(batch.features[FINAL]).float(), reduction="none")
    regression = (errors.mean(-1) * weights[0]).sum()
    return Outcome(kl + settings.regression_weight * regression, ranks, {"kl": kl, "regression": regression})
