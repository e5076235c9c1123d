"""The loss terms against their definitions, the chunked loss against the whole, and the kernels against both."""

from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from specalign import UserError
from specalign.data.batches import make_batch
from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.common.vocabulary_sampling import inclusion_probabilities, sample_vocabulary
from specalign.kernels import divergence
from specalign.kernels.divergence import divergence_native, divergence_reference
from specalign.kernels.divergence_types import Chunk, DivergenceOutput
from specalign.kernels.loss import Loss
from specalign.kernels.native import load_native
from specalign.kernels.vocabulary_loss import Projection, chunked_loss
from specalign.target.hidden_states import FINAL_LAYER_ID

KL = Loss(kl=1)
EVERY_TERM = Loss(kl=0.3, reverse_kl=0.2, tv=0.5, lk_log=0.4, lk_mix=0.7, ce=0.1)


def by_definition(term, log_q, p, labels, coverage=1):
    q = log_q.exp()
    overlap = torch.minimum(log_q.exp(), p * coverage).sum(-1)
    kl = F.kl_div(log_q, p, reduction="none").sum(-1)
    share = (-3 * overlap.detach()).exp()
    return {
        "kl": kl,
        "reverse_kl": (q * (log_q - p.log())).sum(-1),
        "tv": 1 - overlap,
        "lk_log": -overlap.log(),
        "lk_mix": share * kl + (1 - share) * (1 - overlap),
        "ce": F.nll_loss(log_q, labels, reduction="none"),
    }[term]


@pytest.mark.parametrize("term", Loss._fields)
def test_each_term_and_its_gradient_follow_the_definition(term):
    torch.manual_seed(0)
    student, teacher = 2 * torch.randn(2, 6, 30)
    offsets = torch.rand(30)
    coverage = 0.5 + torch.rand(6) / 2
    weights = torch.rand(6)
    labels = torch.arange(6)
    output = divergence_reference(Chunk(student, teacher, offsets, coverage, weights, labels), Loss.parse(term))

    log_q = (student.requires_grad_() + offsets).log_softmax(-1)
    p = (teacher + offsets).softmax(-1)
    expected = weights * by_definition(term, log_q, p, labels, coverage[:, None])
    torch.testing.assert_close(output.losses, expected)
    torch.testing.assert_close(output.gradient, *torch.autograd.grad(expected.sum(), student))


def test_a_loss_is_a_name_or_a_sum():
    assert Loss.parse("0.1*ce + 1.8*tv") == Loss(ce=0.1, tv=1.8) and Loss.parse("lk_mix") == Loss(lk_mix=1)
    for text in ("", "l1", "kl+kl", "0*kl", "-1*kl", "kl*2", "kl+"):
        with pytest.raises(UserError, match=r"eagle\.loss=.* is no loss"):
            Loss.parse(text, "eagle.loss")


@pytest.mark.parametrize("chunk_size", [1, 4, 100])
@pytest.mark.parametrize("token_ids", [None, torch.tensor([9, 1, 12, 4, 5])])
def test_chunks_equal_the_whole(chunk_size, token_ids):
    torch.manual_seed(0)
    size = 20 if token_ids is None else len(token_ids)
    states = torch.randn(2, 11, 6, requires_grad=True)
    heads = torch.randn(2, size, 6, requires_grad=True)
    teacher_logits = torch.randn(11, size)
    weights = torch.rand(2, 11)
    labels = torch.arange(11) + 3
    projection = Projection(lambda rows, depth, tensors: rows @ tensors[0][depth].T, [heads], token_ids)

    def teacher(rows):
        return teacher_logits[rows], torch.ones(11)[rows]

    loss, ranks, overlaps, _ = chunked_loss(
        KL, states, weights, labels, projection, teacher, torch.zeros(size), chunk_size
    )

    ids = list(range(20)) if token_ids is None else token_ids.tolist()
    logits = states @ heads.mT
    kl = F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1).expand(2, -1, -1), reduction="none").sum(-1)
    expected = (kl * weights * torch.tensor([label in ids for label in labels.tolist()])).sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(overlaps, 1 - (logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1) / 2)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * value, [states, heads]) for value in (loss, expected)))
    for index, label in enumerate(labels.tolist()):
        order = [ids[column] for column in logits[1, index].argsort(descending=True)]
        assert ranks[1, index] == order.index(label) if label in ids else ranks[1, index] > size


@pytest.mark.parametrize("chunk_size", [1, 4, 100])
def test_a_depth_that_follows_a_wrong_draft_token_gets_the_unreached_weight(chunk_size):
    torch.manual_seed(0)
    token_ids = torch.tensor([0, 1])
    logits = torch.randn(3, 40, 2, requires_grad=True)
    labels = torch.randint(3, [40])  # token 2 is outside the draft vocabulary
    weights = (torch.arange(40) >= torch.arange(3)[:, None]).float()
    projection = Projection(lambda rows, depth, tensors: rows, [], token_ids)

    def gradient(weights, **options):
        teacher = lambda rows: (torch.zeros(40, 2)[rows], torch.ones(40)[rows])  # noqa: E731
        scores = chunked_loss(KL, logits, weights, labels, projection, teacher, torch.zeros(2), chunk_size, **options)
        return torch.autograd.grad(scores.loss, logits)

    is_right = logits.argmax(-1) == labels
    expected = weights.clone()
    for depth in (1, 2):
        for index in range(depth, 40):
            if not all(is_right[earlier, index - depth + earlier] for earlier in range(depth)):
                expected[depth, index] = 0.25

    assert set(expected[2].tolist()) == {0, 0.25, 1}
    torch.testing.assert_close(gradient(weights, unreached_weight=0.25), gradient(expected))


def test_no_logit_tensor_outgrows_a_chunk():
    vocab_size = 150_000
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    head = torch.nn.Linear(4, vocab_size)
    states = torch.randn(2, 50, 4, requires_grad=True)
    final = torch.randn(50, 4)
    projection = Projection.linear(head)
    offsets = torch.zeros(vocab_size)

    def teacher(rows):
        return head(final[rows]), torch.ones(50)[rows]

    with RecordSizes():
        chunked_loss(
            KL, states, torch.ones(2, 50), torch.arange(50), projection, teacher, offsets, chunk_size=8
        ).loss.backward()
    assert max(sizes) == 8 * vocab_size
    assert head.weight.grad.abs().sum() > 0


def scored_near_the_target(zoo, token_ids, loss, sample=None):
    """Scores a drafter that has the target's head, or some rows of it, and half the target's final hidden states.

    Returns the scores, the gradient of the hidden states, and the target's logits.
    """
    target = zoo.target("llama")
    head = target.head.lm_head_weight
    batch = make_batch(zoo.rows("llama")[:1], (), ModelHiddenStates(target))
    final = batch.at_labels(batch.hidden_states[FINAL_LAYER_ID])
    states = (0.5 * final[None]).requires_grad_()
    projection = Projection(
        lambda rows, _, tensors: rows @ tensors[0].T, [head if token_ids is None else head[token_ids]], token_ids
    )
    scores = LossContext(target.head, ModelHiddenStates(target), loss, 10, sample=sample).score(
        batch, states, torch.ones(1, 24), projection
    )
    return scores, *torch.autograd.grad(scores.loss, states), final @ head.T


def test_the_overlap_counts_the_targets_mass_outside_a_reduced_vocabulary(zoo):
    token_ids = torch.arange(0, 260, 2)
    scores, _, logits = scored_near_the_target(zoo, token_ids, Loss(tv=1))
    expected = torch.minimum((logits[:, token_ids] / 2).softmax(-1), logits.softmax(-1)[:, token_ids]).sum(-1)
    torch.testing.assert_close(scores.overlaps[0], expected, atol=1e-4, rtol=0)


def test_the_order_of_a_vocabulary_changes_nothing(zoo):
    token_ids = torch.arange(zoo.target("llama").vocab_size)
    forward, backward = (
        scored_near_the_target(zoo, ids, Loss(tv=1, ce=1))[0] for ids in (token_ids, token_ids.flip(0))
    )
    torch.testing.assert_close(forward, backward)


@pytest.mark.parametrize("token_ids", [None, torch.arange(10, 250)])
def test_a_sampled_vocabulary_estimates_the_whole(zoo, token_ids):
    ranking, rows = torch.randperm(260, generator=torch.Generator().manual_seed(0)), zoo.rows("llama")[:1]
    inclusion = inclusion_probabilities(ranking, 130)
    assert float(inclusion.sum()) == pytest.approx(130, abs=0.5) and (inclusion[ranking].diff() <= 0).all()
    samples = torch.stack([sample_vocabulary(inclusion, rows, seed) for seed in range(60)])
    assert samples.isfinite().sum(1).max() < 180 and (samples[:, rows[0].input_ids] == 0).all()
    whole, exact, _ = scored_near_the_target(zoo, token_ids, Loss(lk_mix=1))

    def errors(samples):
        estimates = [scored_near_the_target(zoo, token_ids, Loss(lk_mix=1), sample) for sample in samples]
        loss = sum(scores.loss for scores, *_ in estimates) / 60
        gradient = sum(part for _, part, _ in estimates) / 60
        return abs(float(loss.detach() / whole.loss.detach()) - 1), float((gradient - exact).norm() / exact.norm())

    weighted_loss_error, weighted_gradient_error = errors(samples)
    unweighted_loss_error, unweighted_gradient_error = errors(samples.clamp(max=0))
    assert weighted_loss_error < 0.02 < 0.1 < unweighted_loss_error
    assert weighted_gradient_error < 0.15 < 0.2 < unweighted_gradient_error


@pytest.fixture(params=[*tiny.RUNNABLE, "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    """Each tuned version of the divergence op, wrapped to take and return CPU tensors."""
    if request.param in tiny.RUNNABLE:
        return partial(divergence_native, load_native(request.param))
    pytest.importorskip("triton")
    from specalign.kernels.divergence_triton import divergence_fused

    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    device = "cuda" if request.param == "cuda" else "cpu"

    def fused(chunk, loss):
        on_device = Chunk._make(tensor.to(device) for tensor in chunk)
        output = divergence_fused(on_device, loss, block=512)
        return DivergenceOutput._make(tensor.cpu() for tensor in output)

    return fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [1, 7, 512, 1531])
@pytest.mark.parametrize(("loss", "spread"), [(KL, 12), (EVERY_TERM, 3)])
def test_fused_divergences_equal_the_reference(kernel, size, dtype, loss, spread):
    torch.manual_seed(size)
    student, teacher = (spread * torch.randn(2, size, 5) + 30).mT.to(dtype)
    teacher[0, : size // 2] = -torch.inf
    chunk = Chunk(student, teacher, torch.rand(size), torch.rand(5), torch.rand(5), torch.randint(size, (5,)))
    rounding = 2e-3 if dtype.itemsize == 2 else 2e-5
    torch.testing.assert_close(kernel(chunk, loss), divergence_reference(chunk, loss), atol=5e-5, rtol=rounding)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("term", ["kl", "tv"])
def test_overflowed_logits_show_in_the_loss_and_rank_last(kernel, term):
    student, teacher = torch.randn(2, 3, 20)
    student[0] = torch.nan
    student[1, 4] = torch.inf
    teacher[2, 4] = torch.nan
    output = kernel(Chunk.plain(student, teacher, torch.ones(3), torch.arange(3)), Loss.parse(term))
    assert output.losses.isnan().all() and output.ranks[0] == 20


def test_cuda_gets_the_fused_divergence_or_the_reason(monkeypatch):
    pytest.importorskip("triton")
    assert divergence._fused_agrees(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for unsupported_reason, expected in ((None, "triton"), ("no compiler", "pytorch (no compiler)")):
        monkeypatch.setattr(
            divergence, "triton_unsupported_reason", lambda _, unsupported_reason=unsupported_reason: unsupported_reason
        )
        assert str(divergence.choose_divergence.__wrapped__(torch.device("cuda"))[1]) == expected
