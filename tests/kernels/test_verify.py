"""The verification rules, and the Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.kernels.path import KernelPath, triton_unsupported_reason
from specalign.kernels.verify import choose_verifier, draw, fused_agrees, probabilities, verify_reference
from specalign.kernels.verify_inputs import VerifyInputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAMPLINGS = [SamplingParams(), SamplingParams(1.0), SamplingParams(0.6, top_k=5), SamplingParams(1.4, top_p=0.8)]


@pytest.fixture
def fused():
    pytest.importorskip("triton")
    from specalign.kernels.verify_triton import verify_fused

    return verify_fused


def random_case(seed, vocab_size, sampling, kind, dtype=torch.float32):
    """Makes a random draft. `kind` is "tree", "chain", or "block" for a chain with block verification."""
    rng = random.Random(seed)
    sampler = Sampler(sampling, DEVICE, seed)
    torch.manual_seed(seed)
    num_nodes = rng.randint(1, 11 if kind == "tree" else 6)
    logits = torch.randn(num_nodes, vocab_size, device=DEVICE)
    # A few likely tokens, one in the ragged last block, so that walks go deep and still meet rejections.
    logits[:, [*rng.sample(range(vocab_size), 2), vocab_size - 1]] += 2 + torch.tensor(vocab_size).log()
    logits = logits.to(dtype)

    tokens = [0]
    draft_logits = None
    if kind == "tree":
        parents = [-1] + [rng.randrange(max(0, node - 3), node) for node in range(1, num_nodes)]
        tokens += [int(logits[parent].topk(2).indices[rng.randrange(2)]) for parent in parents[1:]]
    else:
        parents = list(range(-1, num_nodes - 1))
        steps = [sampler.draft_token(row[None] + 0.8 * torch.randn_like(row)) for row in logits[:-1]]
        tokens += [int(token) for token, _ in steps]
        if steps and not sampling.is_greedy:
            draft_logits = torch.cat([row for _, row in steps])

    return VerifyInputs(
        logits=logits,
        tokens=torch.tensor(tokens, device=DEVICE),
        parents=torch.tensor(parents, device=DEVICE),
        temperature=sampling.temperature,
        uniforms=None if sampling.is_greedy else sampler.uniforms(num_nodes, 2),
        floors=sampling.floors(logits),
        draft_logits=draft_logits,
        is_blockwise=kind == "block",
    )


@pytest.mark.parametrize("kind", ["chain", "block", "tree"])
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "plain", "top_k", "top_p"])
def test_fused_equals_reference(fused, kind, sampling):
    outcomes = set()
    for seed, (vocab_size, block) in enumerate([(7, 2048), (100, 32), (128, 64), (4099, 2048)] * 5):
        inputs = random_case(seed, vocab_size, sampling, kind, torch.float16 if seed % 3 == 0 else torch.float32)
        expected = verify_reference(inputs).tolist()
        assert fused(inputs, block).tolist() == expected

        path = expected[0]
        if max(path) > 0:
            outcomes.add("accepted")
        if -1 in path:
            outcomes.add("rejected")
    assert outcomes == {"accepted", "rejected"}


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_extreme_uniforms_never_sample_an_impossible_token(fused, uniform):
    logits = torch.full((2, 100), -torch.inf, device=DEVICE)
    logits[:, [37, 41, 70]] = torch.tensor([0.1, 0.7, 0.3], device=DEVICE)
    tokens = torch.tensor([0, 41], device=DEVICE)
    parents = torch.tensor([-1, 0], device=DEVICE)
    uniforms = torch.full((2, 2), uniform, device=DEVICE)
    inputs = VerifyInputs(logits, tokens, parents, temperature=1.0, uniforms=uniforms)
    sampled = replace(inputs, draft_logits=logits[:1].clone())
    for case in (inputs, sampled, replace(sampled, is_blockwise=True)):
        for result in (fused(case, 16), verify_reference(case)):
            assert set(result[1].tolist()) <= {37, 41, 70, -1}


def test_greedy_ties_go_to_the_first_token(fused):
    logits = torch.zeros(1, 100, device=DEVICE)
    logits[0, [35, 36, 90]] = 1
    inputs = VerifyInputs(logits, tokens=torch.tensor([0], device=DEVICE), parents=torch.tensor([-1], device=DEVICE))
    assert fused(inputs, 32).tolist() == verify_reference(inputs).tolist() == [[0], [35]]


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_kernels_compile_for(fused, architecture, tmp_path):
    # The interpreter replaces the kernels at import, so compiling takes a process without it.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    script = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    result = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split() == ["block_stats_kernel", "residual_kernel", "walk_kernel", "divergence_kernel"]


def test_the_fused_kernel_must_launch_and_match_the_reference(fused, monkeypatch):
    assert triton_unsupported_reason(lambda: fused_agrees(DEVICE)) is None
    assert "did not launch: division" in triton_unsupported_reason(lambda: 1 / 0)
    monkeypatch.setattr("specalign.kernels.verify_triton.verify_fused", lambda x: fused(replace(x, uniforms=None)))
    assert "disagrees" in triton_unsupported_reason(lambda: fused_agrees(DEVICE))


@pytest.mark.parametrize("unsupported_reason", [None, "no compiler"])
def test_cuda_gets_the_fused_kernel_or_the_reason(fused, monkeypatch, unsupported_reason):
    monkeypatch.setattr("specalign.kernels.verify.triton_unsupported_reason", lambda _: unsupported_reason)
    expected = (
        (verify_reference, KernelPath("pytorch", unsupported_reason))
        if unsupported_reason
        else (fused, KernelPath("triton"))
    )
    assert choose_verifier.__wrapped__(torch.device("cuda")) == expected
    assert "needs CUDA" in choose_verifier(torch.device("cpu"))[1].reason


@pytest.mark.parametrize("drafting", ["argmax", "sampled", "reduced vocabulary"])
def test_first_token_follows_the_target(drafting):
    """Taking the softmax as q for an argmax draft, a known fault, would give 0.75."""
    sampler = Sampler(SamplingParams(1.0), torch.device("cpu"), 0)
    logits = torch.tensor([[0.6, 0.4]] * 2).log()
    parents = torch.tensor([-1, 0])
    q = torch.tensor([[1.0, 0.0] if drafting == "reduced vocabulary" else [0.8, 0.2]]).log()
    zeros = 0
    for _ in range(12_000):
        token, draft_logits = (q.argmax(-1), None) if drafting == "argmax" else sampler.draft_token(q)
        inputs = VerifyInputs(
            logits,
            token.repeat(2),
            parents,
            temperature=1.0,
            uniforms=sampler.uniforms(2, 2),
            draft_logits=draft_logits,
        )
        zeros += int(verify_reference(inputs)[1, 0]) == 0
    assert zeros / 12_000 == pytest.approx(0.6, abs=0.015)


def test_block_verification_is_exact_and_accepts_more_than_rejection_sampling():
    """With p = (1/3, 2/3) and q = (2/3, 1/3) at each of two tokens, the rules accept 10/9 and 11/9 on average."""
    sampler = Sampler(SamplingParams(1.0), torch.device("cpu"), 0)
    p = torch.tensor([[1.0, 2.0]] * 3).log()
    q = torch.tensor([[2.0, 1.0]] * 2).log()
    parents = torch.arange(-1, 2)
    num_accepted = {False: 0, True: 0}  # by is_blockwise
    counts = torch.zeros(2, 2)  # of block verification's first two tokens

    for _ in range(5000):
        tokens = (sampler.uniforms(3) < 1 / 3).long()
        for is_blockwise in num_accepted:
            inputs = VerifyInputs(
                p,
                tokens,
                parents,
                temperature=1.0,
                uniforms=sampler.uniforms(3, 2),
                draft_logits=q,
                is_blockwise=is_blockwise,
            )
            emitted = [token for token in verify_reference(inputs)[1].tolist() if token >= 0]
            num_accepted[is_blockwise] += len(emitted) - 1

        # If only one token was emitted, the second is sampled from p, as the next round would.
        sample_from_p = int(sampler.uniforms(1) < 2 / 3)
        first, second = [*emitted, sample_from_p][:2]
        counts[first, second] += 1

    assert [total / 5000 for total in num_accepted.values()] == pytest.approx([10 / 9, 11 / 9], abs=0.035)
    assert (counts.flatten() / 5000).tolist() == pytest.approx([1 / 9, 2 / 9, 2 / 9, 4 / 9], abs=0.02)


@pytest.mark.parametrize(("top_k", "top_p"), [(7, None), (None, 0.7), (9, 0.5), (500, 1.0), (None, 1e-6)])
def test_truncation_equals_transformers(top_k, top_p):
    logits = 2 * torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    expected = TemperatureLogitsWarper(0.7)(None, logits)
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p else expected
    floors = SamplingParams(0.7, top_k, top_p).floors(logits)
    torch.testing.assert_close(probabilities(logits, 0.7, floors), expected.softmax(-1))


def test_a_broken_drafter_still_gives_a_distribution():
    sampler = Sampler(SamplingParams(0.5), torch.device("cpu"), 0)
    token, logits = sampler.draft_token(torch.tensor([[torch.nan, torch.inf, 0.0, -torch.inf]]))
    assert token == draw(probabilities(logits, 0.5), torch.tensor([0.5])) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["chain", "block", "tree"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_fused_at_full_size_never_waits_for_the_host(fused, kind, sampling):
    cases = [random_case(seed, 128_256, sampling, kind, torch.bfloat16) for seed in range(100)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [fused(inputs) for inputs in cases]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # A draw that lands among 128,256 near-empty tokens can round to a neighbour.
    pairs = zip(results, cases, strict=True)
    assert sum(result.tolist() == verify_reference(inputs).tolist() for result, inputs in pairs) >= 95
