"""Times the fused Triton kernels against their PyTorch references, on random logits. No GPU has run this yet."""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from benchmarking import measure_bandwidth, print_table, time_call
from torch import Tensor

from specalign.kernels.divergence import divergence_reference
from specalign.kernels.divergence_triton import divergence_fused
from specalign.kernels.divergence_types import Chunk
from specalign.kernels.loss import Loss
from specalign.kernels.verify import verify_reference
from specalign.kernels.verify_inputs import VerifyInputs
from specalign.kernels.verify_triton import verify_fused

_CHAIN_LENGTH = 5
_MAX_TREE_NODES = 64  # the root included


@dataclass(frozen=True)
class KernelCase:
    """Holds the two implementations of an op, bound to the same inputs."""

    reference: Callable[[], object]
    fused: Callable[[], object]
    num_bytes: int  # that any implementation must read or write

    def time(self, device: torch.device, repeats: int) -> tuple[float, float]:
        """Returns the median seconds of the reference and of the fused op, after a call that compiles them."""
        self.reference()
        self.fused()

        reference_seconds = []
        fused_seconds = []
        for _ in range(repeats):
            reference_seconds.append(time_call(self.reference, device))
            fused_seconds.append(time_call(self.fused, device))
        return statistics.median(reference_seconds), statistics.median(fused_seconds)


def verification_case(
    logits: Tensor, parents: list[int], temperature: float, has_draft_logits: bool = False
) -> KernelCase:
    """Builds the verification of one draft. `parents` holds each node's parent, and -1 for the root."""
    device = logits.device
    logits = logits[None, : len(parents)]
    parent_indices = torch.tensor([parents], device=device)
    num_bytes = logits.nbytes

    draft_logits = None
    if has_draft_logits:
        draft_logits = logits[:, :-1] + 0.3 * torch.randn_like(logits[:, :-1])
        num_bytes += draft_logits.nbytes

    is_chain = all(parent == node - 1 for node, parent in enumerate(parents))
    inputs = VerifyInputs(
        logits=logits,
        # Each node holds the target's best token after its parent, so that a long path is accepted.
        tokens=logits.argmax(-1).gather(1, parent_indices.clamp(min=0)),
        parents=parent_indices,
        tree_mask=None if is_chain else _tree_mask(parents)[None].to(device),
        temperature=temperature,
        uniforms=torch.rand(1, len(parents), 2, device=device) if temperature else None,
        draft_logits=draft_logits,
    )

    # The time includes copying the result to the host, since the decode loop waits for that.
    return KernelCase(
        reference=lambda: verify_reference(inputs).tolist(),
        fused=lambda: verify_fused(inputs).tolist(),
        num_bytes=num_bytes,
    )


def _tree_mask(parents: list[int]) -> Tensor:
    """Returns [nodes, nodes], whose row i marks node i and its ancestors."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], start=1):
        mask[node] |= mask[parent]
    return mask


def loss_case(student_logits: Tensor, teacher_logits: Tensor) -> KernelCase:
    """Builds the loss and the gradient of one chunk of tokens."""
    weights = torch.ones(len(student_logits), device=student_logits.device)
    chunk = Chunk.plain(student_logits, teacher_logits, weights, labels=teacher_logits.argmax(-1))
    loss = Loss(lk_mix=1)
    return KernelCase(
        reference=partial(divergence_reference, chunk, loss),
        fused=partial(divergence_fused, chunk, loss),
        num_bytes=3 * student_logits.nbytes,  # it reads both sets of logits, and writes the gradient
    )


def make_cases(num_tokens: int, vocab_size: int, device: torch.device) -> dict[str, KernelCase]:
    """Builds every case from random bf16 logits, under the name of its row in the table."""
    student_logits = (4 * torch.randn(num_tokens, vocab_size, device=device)).bfloat16()
    teacher_logits = (4 * torch.randn(num_tokens, vocab_size, device=device)).bfloat16()

    chain = [node - 1 for node in range(_CHAIN_LENGTH + 1)]
    binary_tree = [(node - 1) // 2 for node in range(min(_MAX_TREE_NODES, num_tokens))]
    chain_name = f"verify a chain of {_CHAIN_LENGTH}"
    tree_name = f"verify a tree of {len(binary_tree) - 1}"

    return {
        f"{chain_name}, greedy": verification_case(teacher_logits, chain, temperature=0.0),
        f"{chain_name}, sampled": verification_case(teacher_logits, chain, temperature=1.0, has_draft_logits=True),
        f"{tree_name}, greedy": verification_case(teacher_logits, binary_tree, temperature=0.0),
        f"{tree_name}, sampled": verification_case(teacher_logits, binary_tree, temperature=1.0),
        f"the loss of {num_tokens} tokens": loss_case(student_logits, teacher_logits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1, and its times are meaningless")
    parser.add_argument("--vocab", type=int, default=128256)
    parser.add_argument("--rows", type=int, default=256, help="tokens in a chunk of the loss")
    parser.add_argument("--repeats", type=int, default=200)
    args = parser.parse_args()

    device = torch.device(args.device)
    cases = make_cases(num_tokens=args.rows, vocab_size=args.vocab, device=device)
    bandwidth = measure_bandwidth(device)

    rows = []
    for name, case in cases.items():
        reference_seconds, fused_seconds = case.time(device, args.repeats)
        reference_us = 1e6 * reference_seconds
        fused_us = 1e6 * fused_seconds
        limit_us = 1e6 * case.num_bytes / bandwidth
        rows.append(
            [name, f"{reference_us:.0f}", f"{fused_us:.0f}", f"{reference_us / fused_us:.1f}", f"{limit_us:.1f}"]
        )

    header = [f"median microseconds, {args.vocab} bf16 logits", "reference", "fused", "ratio", "limit"]
    print_table(device, header, rows)


if __name__ == "__main__":
    main()
