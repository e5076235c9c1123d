"""Starting weights that already do what a drafter would take long to learn: copy from the text, and look just behind.

They are set by least squares on a few rows, so they need nothing of the target's architecture. Call these with the
target's device as the default one: at the width of a large model, a CPU would take minutes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.hidden_state_drafter import channel_sizes
from specalign.drafters.common.layers import Attention
from specalign.drafters.common.vocabulary import head_rows
from specalign.target.head import TargetHead
from specalign.target.hidden_states import HiddenStates

_NUM_CODED = 16384  # tokens, the likeliest
_RIDGE = 0.05
_SOFTENING = 0.4  # at the size of the target's own states, the first logits would be confident noise
_MATCH_SCORE, _COPY_BOOST = 20.0, 6.0  # logits: of attention between equal tokens, and of the token then copied
_NEAR_SCORE = 32.0  # of attention at no distance
_FIRST_SHARE = 0.5  # of the first tap in the fused state, against the last


def unit(states: Tensor) -> Tensor:
    return F.rms_norm(states.float().nan_to_num(), states.shape[-1:], eps=1e-6)


def text_of(sample: Batch) -> tuple[Tensor, HiddenStates]:
    """Tokens and their features. A row's first is left out: its states are a thousand times the rest."""
    anchors = Anchors(sample)
    kept = anchors.context_positions > 0
    hidden_states = {
        layer_id: states[kept].float()
        for layer_id, states in anchors.hidden_states(tuple(sample.hidden_states)).items()
    }
    return anchors.context_tokens[kept], hidden_states


def least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The weight [outputs' width, inputs' width] of the linear layer that comes closest."""
    moments = (inputs.T @ inputs).double()
    moments.diagonal().add_(_RIDGE * moments.diagonal().mean() + 1e-12)
    return torch.linalg.solve(moments, (inputs.T @ outputs).double()).T.float()


class TokenCodes:
    """Normed embeddings, whitened: a token's code is nearly at right angles to every other's."""

    def __init__(self, target: TargetHead, ranking: Tensor, text: Tensor) -> None:
        self._target, self._likeliest = target, ranking[:_NUM_CODED].to(target.device)
        self._embedded = self.embed(self._likeliest)
        # Common tokens count for half, or their codes would be the longest and match everything.
        moments = torch.stack([rows.T @ rows / len(rows) for rows in (self._embedded, self.embed(text))]).mean(0)
        sizes, directions = torch.linalg.eigh(moments.double())
        # Strongest first. The solver's signs are arbitrary, and may differ between ranks.
        directions *= directions.sum(0).sign()
        self.whitening = (directions / (sizes + 0.01 * sizes.mean() + 1e-12).sqrt()).T.flip(0).float()

    def embed(self, tokens: Tensor) -> Tensor:
        return unit(F.embedding(tokens, self._target.embedding_weight))

    def coder(self, size: int) -> Tensor:
        """[size, width], from a normed embedding to its code."""
        return self.whitening[torch.arange(size) % len(self.whitening)]

    def booster(self, size: int) -> Tensor:
        """[width, size], from a code to the input of the target's head that adds about 1 to that token's logit."""
        return least_squares(head_rows(self._target, self._likeliest), self._embedded @ self.coder(size).T).T / size


def pass_hidden_states(fc: nn.Linear, num_aux_layers: int) -> None:
    """The last tap knows most about what follows, and the first about the token itself."""
    parts = fc.weight.chunk(num_aux_layers, dim=1)
    parts[0].diagonal().add_(_FIRST_SHARE)
    parts[-1].diagonal().add_(1)


def head_norm(states: Tensor, final: Tensor) -> Tensor:
    """The weight of a norm that turns `states` into a quieter likeness of the target's final ones."""
    final = final.float().nan_to_num()
    return _SOFTENING * channel_sizes(final).copysign((unit(states) * final).sum(0))


def _by_key_head(attention: Attention, heads: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views: q [key heads, group, head size, inputs], k and v [key heads, head size, inputs], o [width, as q]."""
    keys, values = (part.weight.unflatten(0, (-1, attention.head_dim)) for part in (attention.k_proj, attention.v_proj))
    shape = len(keys), -1, attention.head_dim
    queries, outputs = attention.q_proj.weight.unflatten(0, shape), attention.o_proj.weight.unflatten(1, shape)
    return queries[heads], keys[heads], values[heads], outputs[:, heads]


def attend_to_self(attention: Attention) -> None:
    queries, keys, _, _ = _by_key_head(attention, slice(None))
    queries.copy_(keys.mul_(1.5)[:, None])


def copy_what_followed(
    attention: Attention, heads: slice, codes: TokenCodes, states: Tensor, tokens: Tensor, norm: Tensor
) -> None:
    """Induction heads, for rows of [the next token's embedding, a state]. `states` are those at `tokens`.

    A row looks for earlier states whose token is its own next one, and boosts the token that followed there.
    """
    queries, keys, values, outputs = _by_key_head(attention, heads)
    num_heads, size, width = len(keys), attention.head_dim, states.shape[1]
    # RoPE turns these so slowly that a match holds at a distance.
    is_slow = torch.arange(size) % (size // 2) >= size // 4
    coder = codes.coder(num_heads * int(is_slow.sum())).unflatten(0, (-1, num_heads)).transpose(0, 1)
    coder = coder * (_MATCH_SCORE * size**0.5 / coder.shape[1]) ** 0.5
    for part in (queries, keys, values):
        part.mul_(0.1)
    queries[:, :, is_slow, :width] += coder[:, None]
    keys[:, is_slow, width:] += coder @ least_squares(unit(states), codes.embed(tokens))
    values[..., :width] += codes.coder(num_heads * size).unflatten(0, (num_heads, size))
    boost = _COPY_BOOST * codes.booster(num_heads * size) / norm[:, None] / outputs.shape[2]
    outputs.mul_(0.3).add_(boost.unflatten(1, (num_heads, 1, size)))


def read_nearest(attention: Attention, context: Tensor, slots: Tensor) -> None:
    """Each head brings a slice of the context's last states to a slot. Both are samples of the attention's input."""
    queries, keys, values, outputs = _by_key_head(attention, slice(None))
    inputs, size = torch.cat([context, slots]), attention.head_dim
    is_context = (torch.arange(len(inputs)) < len(context)).float()[:, None]
    # Between constant queries and keys, RoPE's quick channels make the score fall with distance.
    quick = slice(0, max(1, size // 4))
    for part in (queries, keys, values):
        part.mul_(0.5)
    queries[:, :, quick] += 4 * least_squares(slots, torch.ones(len(slots), 1))
    keys[:, quick] += 4 * least_squares(inputs, is_context)
    # They are normed, so only the norms' weights can sharpen the attention.
    for norm in (attention.q_norm, attention.k_norm):
        norm.get_parameter("weight")[quick] = (_NEAR_SCORE / size**0.5) ** 0.5
    passed = torch.eye(len(keys) * size, context.shape[1]).unflatten(0, (-1, size))
    values += passed
    outputs.mul_(0.3).add_(passed.permute(2, 0, 1)[:, :, None] / outputs.shape[2])
