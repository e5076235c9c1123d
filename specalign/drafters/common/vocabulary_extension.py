"""Adds to a warm start's draft vocabulary the frequent tokens of the new corpus that it lacks."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.vocabulary import head_rows
from specalign.drafters.formats.portable import PortableWeights
from specalign.target.head import TargetHead

log = logging.getLogger(__name__)

_RIDGE = 1e-6  # of the mean diagonal; it keeps the fit solvable with fewer tokens than dimensions


@dataclass(frozen=True)
class VocabularyExtension:
    """Adds rows to the tensors that have one for each draft token, and sorts all rows by token id."""

    old_ids: Tensor
    added_ids: Tensor

    @classmethod
    def choose(cls, old_ids: Tensor, context: BuildContext, size_key: str) -> "VocabularyExtension | None":
        """Chooses the missing tokens that a new drafter of this size would have. `size_key` is the config's."""
        if context.resumed_config and context.resumed_config.get(size_key) == len(old_ids):
            return None  # an earlier release may have begun this training

        frequent = context.ranking[: min(len(old_ids), context.num_seen_tokens)]
        # The whole vocabulary has another layout, with no map.
        most_added = len(context.ranking) - len(old_ids) - 1
        added_ids = frequent[~torch.isin(frequent, old_ids)][:most_added]
        if not len(added_ids):
            return None

        log.info("The draft vocabulary of %d gains %d frequent token(s) of this corpus.", len(old_ids), len(added_ids))
        return cls(old_ids, added_ids)

    @property
    def token_ids(self) -> Tensor:
        return torch.cat([self.old_ids, self.added_ids]).sort().values

    def lm_head(self, weight: Tensor, target: TargetHead) -> Tensor:
        """Extends an LM head, which may have been trained, and may be narrower than the target's.

        The new rows are the target's, under the linear map that best takes the target's rows to the head's own.
        """
        known = head_rows(target, self.old_ids).cpu().double()
        added = head_rows(target, self.added_ids).cpu().double()

        # The fit is of what a scaled copy leaves over, so a head that is such a copy stays one exactly.
        is_same_width = weight.shape == known.shape
        scale = (weight * known).sum() / known.square().sum() if is_same_width else 0.0
        residual = weight - scale * known if is_same_width else weight.double()

        gram = known.T @ known
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
        new_rows = added @ torch.linalg.solve(gram, known.T @ residual)
        if is_same_width:
            new_rows += scale * added
        return self._with_rows(weight, new_rows.to(weight.dtype))

    def with_zero_rows(self, weight: Tensor) -> Tensor:
        return self._with_rows(weight, weight.new_zeros(len(self.added_ids), weight.shape[1]))

    def _with_rows(self, weight: Tensor, new_rows: Tensor) -> Tensor:
        order = torch.cat([self.old_ids, self.added_ids]).argsort()
        return torch.cat([weight, new_rows])[order]


def extend_d2t_vocabulary(
    weights: PortableWeights, context: BuildContext, zero_filled: tuple[str, ...] = ()
) -> PortableWeights:
    """Extends a drafter whose map is `d2t` and `t2d`. `zero_filled` names its other tensors with a row a token."""
    config, tensors = weights
    if not {"d2t", "t2d", "lm_head.weight"} <= tensors.keys():
        return weights

    old_ids = tensors["d2t"] + torch.arange(len(tensors["d2t"]))
    if not torch.equal(old_ids.sort().values, tensors["t2d"].nonzero()[:, 0]):
        return weights  # loading reports the damage

    extension = VocabularyExtension.choose(old_ids, context, size_key="draft_vocab_size")
    if extension is None:
        return weights

    token_ids = extension.token_ids
    extended = {name: extension.with_zero_rows(tensors[name]) for name in zero_filled if name in tensors}
    extended["lm_head.weight"] = extension.lm_head(tensors["lm_head.weight"], context.target)
    extended["d2t"] = token_ids - torch.arange(len(token_ids))
    extended["t2d"] = tensors["t2d"].index_fill(0, token_ids, True)
    return config | {"draft_vocab_size": len(token_ids)}, tensors | extended
