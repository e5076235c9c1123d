"""The fused verify kernel against its PyTorch reference, on random logits. Needs a CUDA GPU; none has run it yet."""

import argparse
import statistics
import sys
import time

import torch

from specalign.kernels.verify import Verifier, VerifyInputs, verify_reference


def cases(vocab: int, device: str) -> dict[str, VerifyInputs]:
    def make(parents: list[int], temperature: float, sampled: bool) -> VerifyInputs:
        logits = (4 * torch.randn(len(parents), vocab, device=device)).bfloat16()
        draft = logits[:-1] + 0.3 * torch.randn_like(logits[:-1]) if sampled else None
        links = torch.tensor(parents, device=device)
        # Each node holds its parent's best token, so the walk goes deep.
        tokens = logits.argmax(-1)[links.clamp(min=0)]
        uniforms = torch.rand(len(parents), 2, device=device) if temperature else None
        return VerifyInputs(logits, tokens, links, temperature, uniforms, None, draft)

    chain, tree = list(range(-1, 5)), [(node - 1) // 2 for node in range(64)]
    return {
        "chain of 5, greedy": make(chain, 0.0, False),
        "chain of 5, sampled": make(chain, 1.0, True),
        "tree of 63, greedy": make(tree, 0.0, False),
        "tree of 63, sampled": make(tree, 1.0, False),
    }


def microseconds(verifier: Verifier, inputs: VerifyInputs) -> float:
    """Until the verdict is on the host, which is what the decoder waits for."""
    started = time.perf_counter()
    verifier(inputs).tolist()
    return 1e6 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=128256)
    parser.add_argument("--repeats", type=int, default=300)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU.")
    from specalign.kernels.verify_triton import verify_fused

    print(f"{torch.cuda.get_device_name()}, vocabulary {args.vocab}, bf16 logits, median microseconds")
    print("| case | reference | fused | ratio |\n|---|--:|--:|--:|")
    for name, inputs in cases(args.vocab, "cuda").items():
        rounds = [[microseconds(run, inputs) for run in (verify_reference, verify_fused)] for _ in range(args.repeats)]
        reference, fused = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"| {name} | {reference:.0f} | {fused:.0f} | {reference / fused:.1f} |")


if __name__ == "__main__":
    main()
