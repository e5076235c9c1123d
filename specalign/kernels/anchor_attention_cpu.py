"""Computes the attention of training with PyTorch's flash attention for the CPU.

That op returns a log-sum-exp but takes no gradient for it, so autograd cannot follow the merge. Given the merged output
and log-sum-exp, though, its backward op computes exactly the context's share of the gradients.
"""

from typing import Any

import torch
from torch import Tensor

from specalign.kernels.anchor_inputs import AnchorInputs, Block, ContextRanges, merge_own_keys, own_scores


def attend(inputs: AnchorInputs, ranges: ContextRanges) -> Tensor:
    # Even with bf16 instructions, the op and the merge take longer in 16 bits.
    dtype = torch.promote_types(inputs.queries.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return _MergedAttention.apply(ranges, *[tensor.to(dtype) for tensor in inputs]).to(inputs.queries.dtype)


class _MergedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranges: ContextRanges, *tensors: Tensor) -> Tensor:
        inputs = AnchorInputs(*tensors)
        layout = _FlashLayout(inputs)
        queries = layout.fold(inputs.queries)

        outputs = []
        lses = []
        for block in ranges.blocks():
            output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                queries[:, :, block.anchors], *layout.context(block), attn_mask=layout.mask(ranges, block)
            )
            outputs.append(output)
            lses.append(lse)

        from_context = layout.unfold(torch.cat(outputs, dim=2))
        output, lse = merge_own_keys(inputs, from_context, context_lse=layout.unfold(torch.cat(lses, dim=2)))
        ctx.ranges = ranges
        ctx.save_for_backward(output, lse, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, lse, *tensors = ctx.saved_tensors
        inputs = AnchorInputs(*tensors)

        query_gradient, *context_gradients = _context_gradients(inputs, ctx.ranges, output, lse, output_gradient)
        if inputs.own_keys.shape[1] == 0:
            return None, query_gradient, *context_gradients, None, None

        from_own_keys, *own_gradients = _own_gradients(inputs, output, lse, output_gradient)
        return None, query_gradient + from_own_keys, *context_gradients, *own_gradients


class _FlashLayout:
    """Gives the flash op [batch, key heads, tokens, ...], with one batch entry for each slot and member of a group.

    All those entries then share one mask and one copy of the keys.
    """

    def __init__(self, inputs: AnchorInputs) -> None:
        self._inputs = inputs
        _, self._num_slots, num_heads, _ = inputs.queries.shape
        self._num_key_heads = inputs.context_keys.shape[1]
        self._batch_size = self._num_slots * num_heads // self._num_key_heads

    def fold(self, values: Tensor) -> Tensor:
        """Turns [anchors, slots, heads, ...] into [batch, key heads, anchors, ...]."""
        grouped = values.unflatten(2, (self._num_key_heads, -1))
        return grouped.movedim((1, 3, 2, 0), (0, 1, 2, 3)).contiguous().flatten(0, 1)

    def unfold(self, values: Tensor) -> Tensor:
        grouped = values.unflatten(0, (self._num_slots, -1))
        return grouped.movedim((0, 1, 2, 3), (1, 3, 2, 0)).flatten(2, 3)

    def context(self, block: Block) -> list[Tensor]:
        """Returns the keys and the values of the block's columns."""
        pair = (self._inputs.context_keys, self._inputs.context_values)
        return [tensor[block.columns].transpose(0, 1).expand(self._batch_size, -1, -1, -1) for tensor in pair]

    def mask(self, ranges: ContextRanges, block: Block) -> Tensor:
        return torch.where(ranges.is_masked(block), -torch.inf, 0.0).to(self._inputs.queries.dtype)


def _context_gradients(
    inputs: AnchorInputs, ranges: ContextRanges, output: Tensor, lse: Tensor, output_gradient: Tensor
) -> list[Tensor]:
    """Returns the gradients that pass through the context's scores: of the queries, its keys and its values."""
    layout = _FlashLayout(inputs)
    folded = [layout.fold(tensor) for tensor in (output_gradient, inputs.queries, output, lse)]

    query_gradients = []
    key_gradient = torch.zeros_like(inputs.context_keys)
    value_gradient = torch.zeros_like(key_gradient)
    for block in ranges.blocks():
        block_gradient, queries, block_output, block_lse = (tensor[:, :, block.anchors] for tensor in folded)
        of_queries, of_keys, of_values = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            block_gradient,
            queries,
            *layout.context(block),
            block_output,
            block_lse,
            dropout_p=0.0,
            is_causal=False,
            attn_mask=layout.mask(ranges, block),
        )
        query_gradients.append(of_queries)
        for total, by_entry in ((key_gradient, of_keys), (value_gradient, of_values)):
            summed = by_entry.sum(0) if len(by_entry) > 1 else by_entry[0]
            total[block.columns].add_(summed.transpose(0, 1))

    return [layout.unfold(torch.cat(query_gradients, dim=2)), key_gradient, value_gradient]


def _own_gradients(inputs: AnchorInputs, output: Tensor, lse: Tensor, output_gradient: Tensor) -> list[Tensor]:
    """Returns the gradients that pass through the own keys' scores: of the queries, those keys and their values."""
    queries, output, lse, output_gradient = (
        tensor.unflatten(2, (inputs.own_keys.shape[2], -1)) for tensor in (inputs.queries, output, lse, output_gradient)
    )
    weights = (own_scores(inputs.queries, inputs.own_keys) - lse[..., None]).exp()

    weight_gradient = torch.einsum("askgd,aokd->askgo", output_gradient, inputs.own_values)
    mean_weight_gradient = (output_gradient * output).sum(-1, keepdim=True)  # over the whole softmax
    score_gradient = weights * (weight_gradient - mean_weight_gradient) * queries.shape[-1] ** -0.5
    return [
        torch.einsum("askgo,aokd->askgd", score_gradient, inputs.own_keys).flatten(2, 3),
        torch.einsum("askgo,askgd->aokd", score_gradient, queries),
        torch.einsum("askgo,askgd->aokd", weights, output_gradient),
    ]
