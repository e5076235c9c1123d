"""The verification rules, and the Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import recorder
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specalign.decoding.sampling import SamplingParams
from specalign.decoding.typical_acceptance import verify_typical
from specalign.kernels.path import KernelPath, triton_unsupported_reason
from specalign.kernels.verify import (
    choose_verifier,
    draw,
    fused_agrees,
    probabilities,
    verify_on_host,
    verify_reference,
)
from specalign.kernels.verify_inputs import VerifyInputs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAMPLINGS = [SamplingParams(), SamplingParams(1.0), SamplingParams(0.6, top_k=5), SamplingParams(1.4, top_p=0.8)]
SAMPLING_IDS = ["greedy", "plain", "top_k", "top_p"]
KINDS = ["chain", "block", "tree"]


@pytest.fixture
def fused():
    pytest.importorskip("triton")
    from specalign.kernels.verify_triton import verify_fused

    return verify_fused


def tree_mask_of(parents):
    """Returns the tree mask of one draft, from the list of its nodes' parents."""
    mask = torch.eye(len(parents), dtype=torch.bool, device=DEVICE)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


def seeded_uniforms(seed, device="cpu"):
    """Returns a function that draws numbers in [0, 1), in the shape that it is given."""
    generator = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.rand(shape, generator=generator, device=device)


def random_case(seed, vocab_size, sampling, kind, dtype=torch.float32):
    """Makes a batch of one draft. `kind` is "tree", "chain", or "block" for a chain with block verification."""
    rng = random.Random(seed)
    uniforms = seeded_uniforms(seed, DEVICE)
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
        steps = []
        for row in logits[:-1]:
            noisy = row[None] + 0.8 * torch.randn_like(row)
            steps.append(sampling.draft_tokens(noisy, None if sampling.is_greedy else uniforms(1)))
        tokens += [int(token) for token, _ in steps]
        if steps and not sampling.is_greedy:
            draft_logits = torch.cat([row for _, row in steps])

    floors = sampling.floors(logits)
    return VerifyInputs(
        logits=logits[None],
        tokens=torch.tensor([tokens], device=DEVICE),
        parents=torch.tensor([parents], device=DEVICE),
        tree_mask=tree_mask_of(parents)[None] if kind == "tree" else None,
        temperature=sampling.temperature,
        uniforms=None if sampling.is_greedy else uniforms(1, num_nodes, 2),
        floors=None if floors is None else floors[None],
        draft_logits=None if draft_logits is None else draft_logits[None],
        is_blockwise=kind == "block",
    )


def padded_batch(cases, num_nodes=13):
    """Joins batches of one draft, with junk as padding: after a chain, and anywhere in a tree.

    It also returns the new index of each draft's nodes.
    """
    rng = random.Random(0)
    first = cases[0]
    shape = (len(cases), num_nodes)
    logits = first.logits.new_full((*shape, first.logits.shape[-1]), torch.nan)
    has_draft_logits = any(case.draft_logits is not None for case in cases)
    batch = replace(
        first,
        logits=logits,
        tokens=torch.tensor([rng.choices([-1, 0, 10**9], k=num_nodes) for _ in cases], device=DEVICE),
        parents=torch.full(shape, -1, device=DEVICE),
        tree_mask=None if first.tree_mask is None else torch.rand(*shape, num_nodes, device=DEVICE) < 0.2,
        uniforms=None if first.uniforms is None else torch.zeros(*shape, 2, device=DEVICE),
        floors=None if first.floors is None else logits[..., 0].clone(),
        draft_logits=logits[:, 1:].clone() if has_draft_logits else None,
    )

    placements = []
    for row, case in enumerate(cases):
        num_real = case.tokens.shape[1]
        nodes = list(range(num_real))
        if case.tree_mask is not None:
            nodes = [0, *sorted(rng.sample(range(1, num_nodes), num_real - 1))]
        placements.append(nodes)

        for name in ("logits", "tokens", "uniforms", "floors"):
            if getattr(case, name) is not None:
                getattr(batch, name)[row, nodes] = getattr(case, name)[0]
        for node, parent in zip(nodes[1:], case.parents[0, 1:].tolist(), strict=True):
            batch.parents[row, node] = nodes[parent]
        if case.tree_mask is not None:
            batch.tree_mask[row, nodes] = tree_mask_of(batch.parents[row].tolist())[nodes]
        if case.draft_logits is not None:
            batch.draft_logits[row, : num_real - 1] = case.draft_logits[0]

        # Every other chain is padded with what would be accepted, if it were not padding.
        if case.tree_mask is None and row % 2:
            batch.logits[row, num_real:] = case.logits[0, -1]
            batch.tokens[row, num_real:] = case.logits[0, -1].argmax()
            if has_draft_logits:
                batch.draft_logits[row, num_real - 1 :] = 0.0
    return batch, placements


@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=SAMPLING_IDS)
def test_fused_equals_reference(fused, kind, sampling):
    outcomes = set()
    for seed, (vocab_size, block) in enumerate([(7, 2048), (100, 32), (128, 64), (4099, 2048)] * 5):
        inputs = random_case(seed, vocab_size, sampling, kind, torch.float16 if seed % 3 == 0 else torch.float32)
        expected = verify_reference(inputs).tolist()
        assert fused(inputs, block).tolist() == expected

        path = expected[0][0]
        if max(path) > 0:
            outcomes.add("accepted")
        if -1 in path:
            outcomes.add("rejected")
    assert outcomes == {"accepted", "rejected"}


@pytest.mark.parametrize("verifier", [verify_reference, verify_typical])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=SAMPLING_IDS)
def test_a_batch_row_equals_the_row_alone_and_unpadded(verifier, kind, sampling):
    cases = [random_case(seed, 20, sampling, kind) for seed in range(30)]
    batch, placements = padded_batch(cases)
    for case, nodes, row in zip(cases, placements, verifier(batch).tolist(), strict=True):
        path, tokens = verifier(case)[0].tolist()
        padding = [-1] * (len(row[0]) - len(path))
        assert row == [[nodes[node] if node >= 0 else -1 for node in path] + padding, tokens + padding]


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS[::2], ids=SAMPLING_IDS[::2])
def test_fused_equals_reference_on_a_padded_batch(fused, kind, sampling):
    batch, _ = padded_batch([random_case(seed, 50, sampling, kind) for seed in range(8)], num_nodes=11)
    assert fused(batch, 32).tolist() == verify_reference(batch).tolist()


@pytest.mark.parametrize("is_greedy", [True, False])
def test_the_walk_takes_the_first_duplicate_and_nothing_below_padding(fused, is_greedy):
    # Every node holds the only possible token. Node 1 is padding, and its row of the mask does not even mark itself.
    logits = torch.tensor([0.0, -torch.inf], device=DEVICE).repeat(1, 7, 1)
    parents = [-1, -1, 1, 2, 0, 0, 3]
    tree_mask = tree_mask_of(parents)
    tree_mask[:, 1] = False
    inputs = VerifyInputs(
        logits,
        tokens=torch.zeros(1, 7, dtype=torch.long, device=DEVICE),
        parents=torch.tensor([parents], device=DEVICE),
        tree_mask=tree_mask[None],
        temperature=1.0,
        uniforms=None if is_greedy else torch.full((1, 7, 2), 0.5, device=DEVICE),
    )
    for verifier in (verify_reference, fused, verify_typical):
        assert verifier(inputs).tolist() == [[[0, 4] + [-1] * 5, [0, 0] + [-1] * 5]]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the cases are on the GPU")
@pytest.mark.parametrize("kind", ["chain", "tree"])
def test_the_walk_on_the_host_equals_the_reference(kind):
    inputs, _ = padded_batch([random_case(seed, 50, SamplingParams(), kind) for seed in range(60)])
    expected = verify_reference(inputs)

    assert torch.equal(verify_on_host(inputs), expected)
    assert {1, 2, 3} <= set((expected[:, 0] >= 0).sum(1).tolist())


def test_typical_acceptance_takes_the_likeliest_of_the_longest_passing_paths():
    # Token 3 is too unlikely to pass, so the deepest path, through node 3, is out.
    parents = [-1, 0, 0, 0, 1, 2, 3, 6]
    inputs = VerifyInputs(
        logits=torch.tensor([0.5, 0.3, 0.19, 0.01], device=DEVICE).log().repeat(1, 8, 1),
        tokens=torch.tensor([[3, 0, 1, 3, 2, 0, 0, 0]], device=DEVICE),
        parents=torch.tensor([parents], device=DEVICE),
        tree_mask=tree_mask_of(parents)[None],
        temperature=1.0,
        uniforms=torch.full((1, 8, 2), 0.9, device=DEVICE),
    )
    assert verify_typical(inputs).tolist() == [[[0, 2, 5] + [-1] * 5, [1, 0, 2] + [-1] * 5]]


@pytest.mark.parametrize("verifier", [verify_reference, verify_typical])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS[::2], ids=SAMPLING_IDS[::2])
def test_a_captured_verifier_follows_its_inputs_in_as_many_operations_for_any_batch(verifier, kind, sampling):
    counts = set()
    for batch_size in (2, 7):
        batch, _ = padded_batch([random_case(seed, 20, sampling, kind) for seed in range(batch_size)])
        expected = verifier(batch).roll(1, dims=0)
        with recorder.Recorder() as recording:
            result = verifier(batch)
        counts.add(len(recording.operations))

        for tensor in filter(torch.is_tensor, vars(batch).values()):
            tensor.copy_(tensor.roll(1, dims=0))
        recording.replay()
        assert torch.equal(result, expected)
    assert len(counts) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS[:2], ids=SAMPLING_IDS[:2])
def test_tokens_stay_in_the_vocabulary_for_broken_logits(fused, kind, sampling):
    batch, _ = padded_batch([random_case(seed, 20, sampling, kind) for seed in range(3)], num_nodes=11)
    batch.logits[0] = torch.nan
    batch.logits[1] = -torch.inf
    batch.logits[2, :, 17] = torch.inf
    for result in (verify_reference(batch), verify_typical(batch), fused(batch, 16)):
        path, tokens = result.unbind(1)
        assert (path[:, 0] == 0).all()
        assert set(tokens[path >= 0].tolist()) <= set(range(20))


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
def test_extreme_uniforms_never_sample_an_impossible_token(fused, uniform):
    logits = torch.full((1, 2, 100), -torch.inf, device=DEVICE)
    logits[..., [37, 41, 70]] = torch.tensor([0.1, 0.7, 0.3], device=DEVICE)
    tokens = torch.tensor([[0, 41]], device=DEVICE)
    parents = torch.tensor([[-1, 0]], device=DEVICE)
    uniforms = torch.full((1, 2, 2), uniform, device=DEVICE)
    inputs = VerifyInputs(logits, tokens, parents, temperature=1.0, uniforms=uniforms)
    sampled = replace(inputs, draft_logits=logits[:, :1].clone())
    for case in (inputs, sampled, replace(sampled, is_blockwise=True)):
        for result in (fused(case, 16), verify_reference(case)):
            assert set(result[0, 1].tolist()) <= {37, 41, 70, -1}


def test_greedy_ties_go_to_the_first_token(fused):
    logits = torch.zeros(1, 1, 100, device=DEVICE)
    logits[..., [35, 36, 90]] = 1
    tokens = torch.tensor([[0]], device=DEVICE)
    inputs = VerifyInputs(logits, tokens, parents=torch.tensor([[-1]], device=DEVICE))
    assert fused(inputs, 32).tolist() == verify_reference(inputs).tolist() == [[[0], [35]]]


@pytest.mark.sample(1)
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_kernels_compile_for(fused, architecture, tmp_path):
    # The interpreter replaces the kernels at import, so compiling takes a process without it.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    script = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    result = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split() == [
        "block_stats_kernel",
        "residual_kernel",
        "walk_kernel",
        "divergence_kernel",
        "attention_kernel",
        "merge_kernel",
    ]


def test_the_fused_kernel_must_launch_and_match_the_reference(fused, monkeypatch):
    assert triton_unsupported_reason(lambda: fused_agrees(DEVICE)) is None
    assert "did not launch: division" in triton_unsupported_reason(lambda: 1 / 0)
    monkeypatch.setattr("specalign.kernels.verify_triton.verify_fused", lambda x: fused(replace(x, uniforms=None)))
    assert "disagrees" in triton_unsupported_reason(lambda: fused_agrees(DEVICE))


@pytest.mark.parametrize("fault", ["padding", "tree", "batch", "vocabulary blocks", "block verification", "floors"])
def test_the_trial_rejects_a_wrong_kernel(fused, monkeypatch, fault):
    def wrong_kernel(inputs):
        chain_parents = torch.arange(-1, inputs.parents.shape[1] - 1, device=DEVICE).expand_as(inputs.parents)
        later_blocks = torch.arange(2048, inputs.logits.shape[2], device=DEVICE)
        changes = {
            "padding": {"parents": chain_parents} if inputs.tree_mask is None else {},
            "tree": {"tree_mask": None},
            "batch": {"logits": inputs.logits[:1].expand_as(inputs.logits)},
            "vocabulary blocks": {"logits": inputs.logits.index_fill(2, later_blocks, -torch.inf)},
            "block verification": {"is_blockwise": False},
            "floors": {"floors": None},
        }
        return verify_reference(replace(inputs, **changes[fault]))

    monkeypatch.setattr("specalign.kernels.verify_triton.verify_fused", wrong_kernel)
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
    uniforms = seeded_uniforms(0)
    batch_size = 12_000
    logits = torch.tensor([0.6, 0.4]).log().expand(batch_size, 2, 2)
    q = torch.tensor([1.0, 0.0] if drafting == "reduced vocabulary" else [0.8, 0.2]).log().expand(batch_size, 2)
    draft_uniforms = None if drafting == "argmax" else uniforms(batch_size)
    tokens, draft_logits = SamplingParams(1.0).draft_tokens(q, draft_uniforms)
    inputs = VerifyInputs(
        logits,
        tokens=tokens[:, None].expand(-1, 2),
        parents=torch.tensor([-1, 0]).expand(batch_size, 2),
        temperature=1.0,
        uniforms=uniforms(batch_size, 2, 2),
        draft_logits=None if draft_logits is None else draft_logits[:, None],
    )
    first_tokens = verify_reference(inputs)[:, 1, 0]
    assert float((first_tokens == 0).float().mean()) == pytest.approx(0.6, abs=0.015)


def test_block_verification_is_exact_and_accepts_more_than_rejection_sampling():
    """With p = (1/3, 2/3) and q = (2/3, 1/3) at each of two tokens, the rules accept 10/9 and 11/9 on average."""
    uniforms = seeded_uniforms(0)
    batch_size = 20_000
    inputs = VerifyInputs(
        logits=torch.tensor([1.0, 2.0]).log().expand(batch_size, 3, 2),
        tokens=(uniforms(batch_size, 3) < 1 / 3).long(),
        parents=torch.arange(-1, 2).expand(batch_size, 3),
        temperature=1.0,
        uniforms=uniforms(batch_size, 3, 2),
        draft_logits=torch.tensor([2.0, 1.0]).log().expand(batch_size, 2, 2),
    )
    by_token = verify_reference(inputs)[:, 1]
    by_block = verify_reference(replace(inputs, is_blockwise=True))[:, 1]
    mean_accepted = [int((emitted[:, 1:] >= 0).sum()) / batch_size for emitted in (by_token, by_block)]
    assert mean_accepted == pytest.approx([10 / 9, 11 / 9], abs=0.035)

    # If only one token was emitted, the second is sampled from p, as the next round would.
    samples_from_p = (uniforms(batch_size) < 2 / 3).long()
    second_tokens = torch.where(by_block[:, 1] >= 0, by_block[:, 1], samples_from_p)
    counts = torch.bincount(2 * by_block[:, 0] + second_tokens)
    assert (counts / batch_size).tolist() == pytest.approx([1 / 9, 2 / 9, 2 / 9, 4 / 9], abs=0.02)


@pytest.mark.parametrize(("top_k", "top_p"), [(7, None), (None, 0.7), (9, 0.5), (500, 1.0), (None, 1e-6)])
def test_truncation_equals_transformers(top_k, top_p):
    logits = 2 * torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    expected = TemperatureLogitsWarper(0.7)(None, logits)
    expected = TopKLogitsWarper(top_k)(None, expected) if top_k else expected
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p else expected
    floors = SamplingParams(0.7, top_k, top_p).floors(logits)
    torch.testing.assert_close(probabilities(logits, 0.7, floors), expected.softmax(-1))


def test_a_broken_drafter_still_gives_a_distribution():
    broken = torch.tensor([[torch.nan, torch.inf, 0.0, -torch.inf]])
    token, logits = SamplingParams(0.5).draft_tokens(broken, seeded_uniforms(0)(1))
    assert token == draw(probabilities(logits, 0.5), torch.tensor([0.5])) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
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


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=SAMPLING_IDS)
def test_every_verifier_replays_in_a_cuda_graph(fused, kind, sampling):
    batch, _ = padded_batch([random_case(seed, 32_000, sampling, kind, torch.bfloat16) for seed in range(16)])
    for verifier in (fused, verify_reference, verify_typical):
        expected = verifier(batch).roll(1, dims=0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = verifier(batch)

        for tensor in filter(torch.is_tensor, vars(batch).values()):
            tensor.copy_(tensor.roll(1, dims=0))
        graph.replay()
        assert torch.equal(result, expected)
