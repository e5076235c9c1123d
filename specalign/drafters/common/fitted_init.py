"""Initialises a drafter with two skills that take long to learn: copying from the context, and attending nearby.

The weights are fitted by least squares on a few examples, so they assume nothing about the target's architecture.
Call these functions with the target's device as torch's default: at a large model's width, a CPU would take minutes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specalign.data.batches import Batch
from specalign.drafters.common.anchors import Anchors
from specalign.drafters.common.channels import channel_sizes
from specalign.drafters.common.layers import Attention
from specalign.drafters.common.vocabulary import head_rows
from specalign.target.head import TargetHead
from specalign.target.hidden_states import HiddenStates

_NUM_FITTED_TOKENS = 16384  # token codes are fitted on this many of the most frequent tokens
_RIDGE = 0.05  # least squares' regularisation, as a share of the inputs' mean second moment
_WHITENING_RIDGE = 0.01  # added to each eigenvalue before whitening, as a share of their mean

_FIRST_LAYER_WEIGHT = 0.5  # of the first aux layer in the fused hidden state, where the last has 1
_HEAD_INPUT_SCALE = 0.25  # at the full size of the target's final states, the first logits would be confident noise
_SELF_ATTENTION_SCALE = 1.5  # on equal query and key weights, which sharpens a position's attention to itself

_MATCH_SCORE = 12.0  # an induction head's attention logit between two equal tokens
_COPY_BOOST = 14.0  # what the induction heads add to the logit of the token that they copy
_NEAR_SCORE = 32.0  # a local head's attention logit at distance 0
_NEAR_CONSTANT = 4  # the value of a local head's constant query and key channels, before QK norm

# The random initial weights are scaled by these before the fitted ones are added.
_INDUCTION_RANDOM_SCALE = 0.1  # an induction head's queries, keys and values
_NEAR_RANDOM_SCALE = 0.5  # a local head's queries, keys and values
_OUTPUT_RANDOM_SCALE = 0.3  # the output projection of both kinds


def rms_normalise(states: Tensor) -> Tensor:
    """Scales each state to a root mean square of 1, in fp32."""
    return F.rms_norm(states.float().nan_to_num(), states.shape[-1:], eps=1e-6)


def tokens_and_hidden_states(sample: Batch) -> tuple[Tensor, HiddenStates]:
    """Returns a batch's tokens [tokens] and their hidden states, each [tokens, width], without padding.

    Each example's first token is left out, because its hidden states are a thousand times larger than the rest.
    """
    anchors = Anchors(sample)
    is_kept = anchors.context_positions > 0

    all_states = anchors.hidden_states(tuple(sample.hidden_states))
    kept_states = {layer_id: states[is_kept].float() for layer_id, states in all_states.items()}
    return anchors.context_tokens[is_kept], kept_states


def least_squares(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Fits a linear layer from `inputs` to `outputs` by ridge regression, and returns its [out, in] weight."""
    moments = (inputs.T @ inputs).double()
    moments.diagonal().add_(_RIDGE * moments.diagonal().mean() + 1e-12)

    cross_moments = (inputs.T @ outputs).double()
    return torch.linalg.solve(moments, cross_moments).T.float()


class TokenCodes:
    """Maps each token to a code, its normed and whitened embedding, which is nearly orthogonal to all other codes."""

    def __init__(self, target: TargetHead, ranking: Tensor, text: Tensor) -> None:
        self._target = target
        self._frequent_ids = ranking[:_NUM_FITTED_TOKENS].to(target.device)
        self._frequent_embeddings = self.embed(self._frequent_ids)

        # Half of the weight goes to tokens as they occur in text. Otherwise the commonest tokens would have the
        # longest codes, and would match everything.
        vocabulary_moments = _second_moments(self._frequent_embeddings)
        text_moments = _second_moments(self.embed(text))
        moments = torch.stack([vocabulary_moments, text_moments]).mean(0)

        eigenvalues, eigenvectors = torch.linalg.eigh(moments.double())
        # The solver's signs are arbitrary, and may differ between ranks.
        eigenvectors *= eigenvectors.sum(0).sign()
        deviations = (eigenvalues + _WHITENING_RIDGE * eigenvalues.mean() + 1e-12).sqrt()

        # [width, width], with the direction of the largest eigenvalue first.
        self.whitening = (eigenvectors / deviations).T.flip(0).float()

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the tokens' normed embeddings."""
        return rms_normalise(F.embedding(tokens, self._target.embedding_weight))

    def coder(self, size: int) -> Tensor:
        """Returns the [size, width] weight that maps a normed embedding to a code of `size` channels."""
        return self.whitening[torch.arange(size) % len(self.whitening)]

    def booster(self, size: int) -> Tensor:
        """Returns the [width, size] weight that maps a code to an LM head input that adds about 1 to its logit."""
        head_weight = head_rows(self._target, self._frequent_ids)
        codes = self._frequent_embeddings @ self.coder(size).T
        return least_squares(head_weight, codes).T / size


def _second_moments(vectors: Tensor) -> Tensor:
    return vectors.T @ vectors / len(vectors)


def init_fc_passthrough(fc: nn.Linear, num_aux_layers: int) -> None:
    """Makes `fc` pass on the hidden states of the last and the first aux layer.

    The last says most about the next token, and the first about the current one.
    """
    weight_by_layer = fc.weight.chunk(num_aux_layers, dim=1)
    weight_by_layer[0].diagonal().add_(_FIRST_LAYER_WEIGHT)
    weight_by_layer[-1].diagonal().add_(1)


def head_norm(states: Tensor, final: Tensor) -> Tensor:
    """Returns the weight of an RMSNorm that makes `states` resemble the target's `final` states, scaled down."""
    final = final.float().nan_to_num()
    correlations = (rms_normalise(states) * final).sum(0)
    return _HEAD_INPUT_SCALE * channel_sizes(final).copysign(correlations)


@dataclass(frozen=True)
class _HeadWeights:
    """Holds views of an attention's weights, split by key head. Writing to a view changes the weight."""

    queries: Tensor  # [key heads, query heads in a group, head size, input width]
    keys: Tensor  # [key heads, head size, input width]
    values: Tensor  # [key heads, head size, input width]
    outputs: Tensor  # [width, key heads, query heads in a group, head size]

    @classmethod
    def of(cls, attention: Attention, key_heads: slice = slice(None)) -> "_HeadWeights":
        keys = attention.k_proj.weight.unflatten(0, (-1, attention.head_dim))
        values = attention.v_proj.weight.unflatten(0, (-1, attention.head_dim))

        grouped_shape = (len(keys), -1, attention.head_dim)
        queries = attention.q_proj.weight.unflatten(0, grouped_shape)
        outputs = attention.o_proj.weight.unflatten(1, grouped_shape)
        return cls(queries[key_heads], keys[key_heads], values[key_heads], outputs[:, key_heads])

    @property
    def group_size(self) -> int:
        return self.outputs.shape[2]

    def scale_input_projections(self, factor: float) -> None:
        for weight in (self.queries, self.keys, self.values):
            weight.mul_(factor)


def init_self_attention(attention: Attention) -> None:
    """Makes every head attend mostly to its own position, by giving its queries the weights of its keys."""
    weights = _HeadWeights.of(attention)
    weights.keys.mul_(_SELF_ATTENTION_SCALE)
    weights.queries.copy_(weights.keys[:, None])


def init_induction_heads(
    attention: Attention, heads: slice, codes: TokenCodes, states: Tensor, tokens: Tensor, norm: Tensor
) -> None:
    """Turns these key heads into induction heads, which predict the token that followed a token's earlier uses.

    The attention's input at position i must be [the embedding of token i + 1, the hidden state of token i]. `states`
    are sample hidden states, of `tokens`. `norm` is the weight of the norm before the LM head.
    """
    weights = _HeadWeights.of(attention, heads)
    weights.scale_input_projections(_INDUCTION_RANDOM_SCALE)

    num_heads = len(weights.keys)
    head_dim = attention.head_dim
    width = states.shape[1]
    embedding_half = slice(None, width)
    state_half = slice(width, None)

    # Tokens are matched in RoPE's low-frequency channels, which rotate so slowly that a match holds at a distance.
    is_slow = torch.arange(head_dim) % (head_dim // 2) >= head_dim // 4
    num_slow = int(is_slow.sum())
    match_coder = codes.coder(num_heads * num_slow).unflatten(0, (-1, num_heads)).transpose(0, 1)
    match_coder = match_coder * (_MATCH_SCORE * head_dim**0.5 / num_slow) ** 0.5

    # The query is the code of token i + 1. The key is the code of token i, as recovered from its hidden state.
    state_to_embedding = least_squares(rms_normalise(states), codes.embed(tokens))
    weights.queries[:, :, is_slow, embedding_half] += match_coder[:, None]
    weights.keys[:, is_slow, state_half] += match_coder @ state_to_embedding

    # The value is the code of the token that followed the match, and the output raises that token's logit.
    code_size = num_heads * head_dim
    weights.values[..., embedding_half] += codes.coder(code_size).unflatten(0, (num_heads, head_dim))
    boost = _COPY_BOOST * codes.booster(code_size) / norm[:, None] / weights.group_size
    weights.outputs.mul_(_OUTPUT_RANDOM_SCALE)
    weights.outputs.add_(boost.unflatten(1, (num_heads, 1, head_dim)))


def init_local_heads(attention: Attention, context: Tensor, slots: Tensor) -> None:
    """Makes every head local: it copies a slice of the context's last hidden states to a draft position.

    `context` and `slots` are samples of the attention's input, at context positions and at draft positions.
    """
    weights = _HeadWeights.of(attention)
    weights.scale_input_projections(_NEAR_RANDOM_SCALE)

    head_dim = attention.head_dim
    inputs = torch.cat([context, slots])
    is_context = (torch.arange(len(inputs)) < len(context)).float()[:, None]

    # Where queries and keys are constant, RoPE's high-frequency channels make the score fall with distance.
    fast_channels = slice(0, max(1, head_dim // 4))
    weights.queries[:, :, fast_channels] += _NEAR_CONSTANT * least_squares(slots, torch.ones(len(slots), 1))
    weights.keys[:, fast_channels] += _NEAR_CONSTANT * least_squares(inputs, is_context)

    # Queries and keys are normed, so only the norms' weights can sharpen the attention.
    for norm in (attention.q_norm, attention.k_norm):
        norm.get_parameter("weight")[fast_channels] = (_NEAR_SCORE / head_dim**0.5) ** 0.5

    # Each key head carries the next `head_dim` channels from its input to the same channels of the output.
    num_heads = len(weights.keys)
    identity = torch.eye(num_heads * head_dim, context.shape[1]).unflatten(0, (-1, head_dim))
    weights.values.add_(identity)
    weights.outputs.mul_(_OUTPUT_RANDOM_SCALE)
    weights.outputs.add_(identity.permute(2, 0, 1)[:, :, None] / weights.group_size)
