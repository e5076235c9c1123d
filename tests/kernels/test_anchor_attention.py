"""The attention of training: every version equals one softmax for each draft, in its output and its gradients."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from specalign.kernels import anchor_attention_cpu, anchor_attention_flex, anchor_attention_reference
from specalign.kernels.anchor_attention import _UntilItFails, choose_anchor_attention
from specalign.kernels.anchor_inputs import AnchorInputs, ContextRanges

# The columns and the anchors of each example.
EXAMPLES = [(3, 2), (700, 290), (1, 1), (40, 5)]
CPU = torch.device("cpu")


def make_case(num_slots, num_own, dtype=torch.float64, device=CPU, head_size=8, examples=EXAMPLES):
    starts = []
    ends = []
    first = 0
    for num_columns, num_anchors in examples:
        starts += [first] * num_anchors
        ends += [first + max(1, position) for position in range(num_columns - num_anchors, num_columns)]
        first += num_columns

    torch.manual_seed(0)
    shapes = [(len(starts), num_slots, 4), (first, 2), (first, 2), (len(starts), num_own, 2), (len(starts), num_own, 2)]
    tensors = [torch.randn(*shape, head_size).to(device, dtype).requires_grad_() for shape in shapes]
    return AnchorInputs(*tensors), ContextRanges(np.array(starts), np.array(ends), device)


def one_draft_at_a_time(inputs, ranges):
    outputs = []
    for anchor, (start, end) in enumerate(zip(ranges.starts, ranges.ends, strict=True)):
        keys = torch.cat([inputs.context_keys[start:end], inputs.own_keys[anchor]])
        values = torch.cat([inputs.context_values[start:end], inputs.own_values[anchor]])
        by_head = [tensor.transpose(0, 1) for tensor in (inputs.queries[anchor], keys, values)]
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*by_head, enable_gqa=True).transpose(0, 1))
    return torch.stack(outputs)


def output_and_gradients(attend, inputs, ranges):
    output = attend(inputs, ranges)
    weights = torch.linspace(-1, 1, output.numel()).sin().view(output.shape).to(output)
    used = [tensor for tensor in inputs if tensor.numel()]
    return [output, *torch.autograd.grad(output, used, weights)]


@pytest.fixture
def unfused_flex(monkeypatch):
    """Traces flex attention as for a GPU, and runs the trace unfused. That reads `mask_mod`, and not the tiles."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(anchor_attention_flex, "_compiled", cache(anchor_attention_flex._compiled.__wrapped__))
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses a backward pass on a CPU


@pytest.mark.parametrize(("num_slots", "num_own"), [(1, 0), (1, 2), (3, 3)])
@pytest.mark.parametrize("version", [anchor_attention_reference, anchor_attention_cpu], ids=["reference", "flash"])
def test_it_equals_one_softmax_for_each_draft(version, num_slots, num_own):
    case = make_case(num_slots, num_own)
    torch.testing.assert_close(
        output_and_gradients(version.attend, *case), output_and_gradients(one_draft_at_a_time, *case)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("num_slots", "num_own"), [(1, 0), (3, 3)])
def test_flex_attention_equals_the_reference_and_is_traced_once_for_all_lengths(unfused_flex, num_slots, num_own):
    for examples, stance in ((EXAMPLES, "default"), ([(1100, 500), (90, 33)], "fail_on_recompile")):
        case = make_case(num_slots, num_own, examples=examples)
        with torch.compiler.set_stance(stance):
            found = output_and_gradients(anchor_attention_flex.attend, *case)
        torch.testing.assert_close(found, output_and_gradients(anchor_attention_reference.attend, *case))


@pytest.mark.parametrize("num_slots", [1, 3])
def test_the_block_mask_lists_the_tiles_that_pytorch_finds(num_slots):
    inputs, ranges = make_case(num_slots, num_own=1)
    mask = anchor_attention_flex.make_block_mask(ranges, num_slots, len(inputs.context_keys))
    dense = flex.create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device="cpu")[0, 0]
    tiles = dense.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)

    def listed(counts, indices):
        return torch.zeros(tiles.shape[:2], dtype=torch.bool).scatter(
            1, indices[0, 0].long(), torch.arange(tiles.shape[1]) < counts[0, 0, :, None]
        )

    unmasked = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    masked = listed(mask.kv_num_blocks, mask.kv_indices)
    assert torch.equal(unmasked, tiles.all(-1)) and unmasked.any()
    assert torch.equal(masked, tiles.any(-1) & ~tiles.all(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_gets_flash_attention(dtype):
    assert str(choose_anchor_attention(CPU, dtype, 16)[1]) == "flash"


def test_a_wrong_or_missing_kernel_gives_the_reference_and_the_reason(monkeypatch):
    choose = choose_anchor_attention.__wrapped__
    correct = anchor_attention_cpu.attend
    monkeypatch.setattr(anchor_attention_cpu, "attend", lambda *arguments: 1.1 * correct(*arguments))
    assert "disagrees" in choose(CPU, torch.float32, 8)[1].reason

    monkeypatch.setattr(anchor_attention_cpu, "attend", lambda *_: 1 / 0)
    attend, path = choose(CPU, torch.float32, 8)
    assert attend is anchor_attention_reference.attend and "division by zero" in path.reason


def test_a_kernel_that_fails_later_gives_way_to_the_reference(caplog):
    case = make_case(num_slots=1, num_own=1)
    attend = _UntilItFails(lambda *_: 1 / 0)
    for _ in range(2):
        assert torch.equal(attend(*case), anchor_attention_reference.attend(*case))
    assert caplog.text.count("division by zero") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("num_slots", "num_own"), [(1, 0), (1, 2), (3, 3)])
def test_a_gpu_gets_flex_attention_and_it_equals_the_reference(num_slots, num_own):
    device = torch.device("cuda:0")
    attend, path = choose_anchor_attention(device, torch.bfloat16, 64)
    assert str(path) == "flex"

    case = make_case(num_slots, num_own, torch.bfloat16, device, head_size=64)
    expected = output_and_gradients(anchor_attention_reference.attend, *case)
    for found, wanted in zip(output_and_gradients(attend, *case), expected, strict=True):
        assert (found - wanted).float().norm() < 0.03 * wanted.float().norm()
