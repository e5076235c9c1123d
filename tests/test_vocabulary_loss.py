from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from specalign.kernels import divergence
from specalign.kernels.divergence import kl_native, kl_reference
from specalign.kernels.native import load_native
from specalign.kernels.vocabulary_loss import Projection, chunked_kl


@pytest.mark.parametrize("chunk_size", [1, 4, 100])
@pytest.mark.parametrize("token_ids", [None, torch.tensor([1, 4, 5, 9, 12])])
def test_chunks_equal_the_whole(chunk_size, token_ids):
    torch.manual_seed(0)
    size = 20 if token_ids is None else len(token_ids)
    states, heads = torch.randn(2, 11, 6, requires_grad=True), torch.randn(2, size, 6, requires_grad=True)
    teacher, weights, labels = torch.randn(11, size), torch.rand(2, 11), torch.arange(11) + 3
    projection = Projection(lambda rows, depth: rows @ heads[depth].T, [heads], token_ids)
    loss, ranks = chunked_kl(states, weights, labels, projection, lambda rows: teacher[rows], chunk_size)

    ids = list(range(20)) if token_ids is None else token_ids.tolist()
    logits = states @ heads.mT
    kl = F.kl_div(logits.log_softmax(-1), teacher.softmax(-1).expand(2, -1, -1), reduction="none").sum(-1)
    expected = (kl * weights * torch.tensor([label in ids for label in labels.tolist()])).sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(0.3 * value, [states, heads]) for value in (loss, expected)))
    for index, label in enumerate(labels.tolist()):
        order = [ids[column] for column in logits[1, index].argsort(descending=True)]
        assert ranks[1, index] == order.index(label) if label in ids else ranks[1, index] > size


def test_no_logit_tensor_outgrows_a_chunk():
    vocab, sizes = 150_000, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    head, states = torch.randn(vocab, 4, requires_grad=True), torch.randn(2, 50, 4, requires_grad=True)
    final, projection = torch.randn(50, 4), Projection(lambda rows, _: rows @ head.T, [head])
    with Watch():
        loss, _ = chunked_kl(states, torch.ones(2, 50), torch.arange(50), projection, lambda r: final[r] @ head.T, 8)
        loss.backward()
    assert max(sizes) == 8 * vocab
    assert head.grad.abs().sum() > 0


@pytest.fixture(params=[*tiny.RUNNABLE, "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    """A divergence, taking and returning CPU tensors."""
    if request.param in tiny.RUNNABLE:
        return partial(kl_native, load_native(request.param))
    pytest.importorskip("triton")
    from specalign.kernels.divergence_triton import kl_fused

    if request.param == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda *inputs: tuple(out.cpu() for out in kl_fused(*(x.to(device) for x in inputs), block=512))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("size", [1, 7, 512, 1531])
def test_fused_divergences_equal_the_reference(kernel, size, dtype):
    torch.manual_seed(size)
    student, teacher = (12 * torch.randn(2, size, 5) + 30).mT.to(dtype)
    teacher[0, : size // 2] = -torch.inf
    inputs = student, teacher, torch.rand(5), torch.randint(size, (5,))
    torch.testing.assert_close(
        kernel(*inputs), kl_reference(*inputs), atol=2e-5, rtol=2e-3 if dtype.itemsize == 2 else 2e-5
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflowed_logits_show_in_the_loss_and_rank_last(kernel):
    student, teacher = torch.randn(2, 3, 20)
    student[0], student[1, 4], teacher[2, 4] = torch.nan, torch.inf, torch.nan
    losses, ranks, _ = kernel(student, teacher, torch.ones(3), torch.arange(3))
    assert losses.isnan().all() and ranks[0] == 20


def test_cuda_gets_the_fused_divergence_or_the_reason(monkeypatch):
    pytest.importorskip("triton")
    assert divergence._fused_agrees(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for obstacle, expected in ((None, "triton"), ("no compiler", "pytorch (no compiler)")):
        monkeypatch.setattr(divergence, "triton_obstacle", lambda _, obstacle=obstacle: obstacle)
        assert str(divergence.choose_divergence.__wrapped__(torch.device("cuda"))[1]) == expected
