"""A drafter's LM head for a CPU that reads only part of its weights.

A low-rank copy of the head estimates every logit, and the full head then computes the commonest tokens and the best
few hundred others again. The other logits stay estimates.
That may cost a drafter a token, but never changes the output.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from specalign.kernels.arena import Arena
from specalign.kernels.int8 import to_int8
from specalign.kernels.linear import PanelLinear
from specalign.kernels.native import NativeKernel, load_native

# Below this, the shortlist would be much of the vocabulary. c/shortlist.h needs at least NUM_COMMON + NUM_GROUPS.
MIN_VOCAB_SIZE = 8192

_CHUNK_ROWS = 4096  # converted at a time, since a copy of a whole head may take gigabytes
_RANK_SHARE = 0.2  # of the head's width
_MIN_SIZE_SHARE = 0.01  # no input channel is taken to be smaller than this share of the mean


class ShortlistHead(nn.Module):
    """Replaces a linear layer with no bias. A row's logits are all shifted alike, so its softmax is the same."""

    def __init__(self, weight: Tensor, input_sizes: Tensor) -> None:
        """`weight` is [vocabulary, width]. `input_sizes` [width] is the weight of the norm before the head."""
        super().__init__()
        kernel = load_native()
        assert isinstance(kernel, NativeKernel) and len(weight) >= MIN_VOCAB_SIZE
        self._library = kernel.library
        self.out_features, self.in_features = weight.shape

        # With inputs of equal size and without the rows' common part, the rank goes to what separates the tokens.
        sizes = input_sizes.detach().float().abs()
        self._input_sizes = sizes.clamp(min=_MIN_SIZE_SHARE * float(sizes.mean()) + 1e-12)
        mean_row = weight.detach().mean(0, dtype=torch.float32)

        def chunks() -> Iterator[Tensor]:
            return ((rows - mean_row) * self._input_sizes for rows in weight.detach().split(_CHUNK_ROWS))

        rank = max(1, int(_RANK_SHARE * self.in_features))
        moments = sum(rows.T @ rows for rows in chunks()) / len(weight)
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.as_tensor(moments).double())
        basis = eigenvectors[:, -rank:].float()
        # Each component's weights get a root mean square of 1, so that the small ones survive rounding.
        component_sizes = eigenvalues[-rank:].clamp(min=1e-24).sqrt().float()
        components = torch.cat([rows @ basis / component_sizes for rows in chunks()])

        arena = Arena()
        self._project = PanelLinear((basis * component_sizes).T, None, kernel, arena, may_round=True)
        self._estimate = PanelLinear(components, None, kernel, arena, may_round=True)

        values, scales = zip(*(to_int8(rows, powers_of_two=False) for rows in chunks()), strict=True)
        self._values = torch.cat(values, out=arena.empty(weight.shape, torch.int8))
        self._scales = torch.cat(scales)

    def forward(self, states: Tensor) -> Tensor:
        inputs = (states / self._input_sizes).contiguous()
        logits = self._estimate(self._project(inputs))  # these check the inputs
        self._library.rescore_shortlist(
            self._values.data_ptr(),
            self._scales.data_ptr(),
            inputs.data_ptr(),
            logits.data_ptr(),
            logits.numel() // self.out_features,
            self.out_features,
            self.in_features,
            torch.get_num_threads(),
        )
        return logits
