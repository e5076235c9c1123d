"""The fused Triton kernels against their PyTorch references, on random logits. No GPU has run this yet."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
from benchmarking import bandwidth, print_table, seconds

from specalign.kernels.divergence import Chunk, divergence_reference
from specalign.kernels.divergence_triton import divergence_fused
from specalign.kernels.loss import Loss
from specalign.kernels.verify import VerifyInputs, verify_reference
from specalign.kernels.verify_triton import verify_fused

# The reference, the fused kernel, and the bytes that either must move.
Case = tuple[Callable[[], object], Callable[[], object], int]


def verifying(logits: torch.Tensor, parents: list[int], temperature: float, is_sampled: bool) -> Case:
    logits, device = logits[: len(parents)], logits.device
    draft = logits[:-1] + 0.3 * torch.randn_like(logits[:-1]) if is_sampled else None
    links = torch.tensor(parents, device=device)
    # Each node holds its parent's best token, so the walk goes deep.
    tokens = logits.argmax(-1)[links.clamp(min=0)]
    uniforms = torch.rand(len(parents), 2, device=device) if temperature else None
    inputs = VerifyInputs(logits, tokens, links, temperature, uniforms, None, draft)
    # Until the verdict is on the host, which is what the decoder waits for.
    runs = (lambda: verify_reference(inputs).tolist()), (lambda: verify_fused(inputs).tolist())
    return *runs, logits.nbytes + (0 if draft is None else draft.nbytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu works under TRITON_INTERPRET=1, and means nothing")
    parser.add_argument("--vocab", type=int, default=128256)
    parser.add_argument("--rows", type=int, default=256, help="tokens in a chunk of the loss")
    parser.add_argument("--repeats", type=int, default=200)
    args = parser.parse_args()

    device = torch.device(args.device)
    student, teacher = (4 * torch.randn(2, args.rows, args.vocab, device=device)).bfloat16()
    chain, tree = list(range(-1, 5)), [(node - 1) // 2 for node in range(min(64, args.rows))]
    chunk = Chunk.plain(student, teacher, torch.ones(args.rows, device=device), teacher.argmax(-1))
    reference, fused = (partial(run, chunk, Loss(lk_mix=1)) for run in (divergence_reference, divergence_fused))
    cases: dict[str, Case] = {
        "verify a chain of 5, greedy": verifying(teacher, chain, 0.0, False),
        "verify a chain of 5, sampled": verifying(teacher, chain, 1.0, True),
        f"verify a tree of {len(tree) - 1}, greedy": verifying(teacher, tree, 0.0, False),
        f"verify a tree of {len(tree) - 1}, sampled": verifying(teacher, tree, 1.0, False),
        f"the loss of {args.rows} tokens": (reference, fused, 3 * student.nbytes),
    }
    table, limit = [], bandwidth(device)
    for name, (*runs, num_bytes) in cases.items():
        turns = [[1e6 * seconds(run, device) for run in runs] for _ in range(args.repeats)]
        reference, fused = (statistics.median(times) for times in zip(*turns, strict=True))
        table.append(
            [name, f"{reference:.0f}", f"{fused:.0f}", f"{reference / fused:.1f}", f"{1e6 * num_bytes / limit:.1f}"]
        )
    print_table(
        device, [f"median microseconds, {args.vocab} bf16 logits", "reference", "fused", "ratio", "limit"], table
    )


if __name__ == "__main__":
    main()
