"""The attention reference against a naive loop, and the Triton kernels against the reference.

The kernels run on a GPU, or else in Triton's interpreter.
"""

from collections import Counter
from dataclasses import replace

import pytest
import recorder
import torch

from specalign.kernels.attention import attention_reference, choose_attention, fused_agrees
from specalign.kernels.attention_inputs import AttentionOptions, StepLayout
from specalign.kernels.path import KernelPath, triton_unsupported_reason

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NUM_KV_HEADS = 2
# A "level" is the newest level of a growing tree, which has more step entries than queries.
KINDS = ["single", "causal", "tree", "level", "bidirectional"]
OPTIONS = {
    "plain": {},
    "short_window": {"window": 2},
    "long_window": {"window": 40},
    "soft_cap": {"soft_cap": 1.5},
    "sinks": {"has_sinks": True},
    "all": {"window": 3, "soft_cap": 1.5, "has_sinks": True},
}
CASES = [(kind, name) for kind in KINDS for name in OPTIONS if kind != "bidirectional" or "window" not in OPTIONS[name]]


@pytest.fixture
def fused():
    pytest.importorskip("triton")
    from specalign.kernels.attention_triton import attention_fused

    return attention_fused


def random_tree_masks(batch_size, num_nodes):
    masks = torch.eye(num_nodes, dtype=torch.bool).repeat(batch_size, 1, 1)
    for mask in masks:
        for node in range(1, num_nodes):
            mask[node] |= mask[int(torch.randint(max(0, node - 2), node, ()))]
    return masks


def random_case(
    kind,
    lengths=(0, 5, 75),
    num_queries=6,
    sizes=(6, 10),
    group_size=3,
    dtype=torch.float32,
    has_sinks=False,
    **options,
):
    """Returns the op's five arguments, with permuted slots. `sizes` holds the key size and the value size."""
    torch.manual_seed(0)
    batch_size = len(lengths)
    lengths = torch.tensor(lengths)
    num_queries = 1 if kind == "single" else num_queries
    num_step_entries = num_queries + 4 if kind == "level" else num_queries

    tree_mask = None
    depths = torch.arange(num_queries)
    if kind == "bidirectional":
        tree_mask = torch.ones(1, num_queries, num_queries, dtype=torch.bool, device=DEVICE).expand(batch_size, -1, -1)
    elif kind in ("tree", "level"):
        tree_mask = random_tree_masks(batch_size, num_step_entries).to(DEVICE)[:, -num_queries:]
        depths = tree_mask.sum(-1).cpu() - 1
    slots = torch.randperm(batch_size + 1)[:batch_size]
    layout = StepLayout(slots.to(DEVICE), lengths.to(DEVICE), (lengths[:, None] + depths).to(DEVICE), tree_mask)

    key_size, value_size = sizes
    num_heads = NUM_KV_HEADS * group_size
    capacity = int(lengths.max()) + num_step_entries + 3
    queries = torch.randn(batch_size, num_heads, num_queries, key_size, device=DEVICE, dtype=dtype).transpose(1, 2)
    keys = torch.randn(batch_size + 1, NUM_KV_HEADS, capacity, key_size, device=DEVICE, dtype=dtype)
    values = torch.randn(batch_size + 1, NUM_KV_HEADS, capacity, value_size, device=DEVICE, dtype=dtype)
    sinks = torch.randn(num_heads, device=DEVICE, dtype=dtype) if has_sinks else None
    return queries, keys, values, layout, AttentionOptions(1.3 * key_size**-0.5, sinks=sinks, **options)


def naive_attention(queries, keys, values, layout, options):
    """Attends from one query of one head at a time, to a list of the entries that it sees."""
    batch_size, num_queries, num_heads, _ = queries.shape
    output = queries.new_empty(batch_size, num_queries, num_heads, values.shape[-1])
    for sequence, query, head in torch.cartesian_prod(*map(torch.arange, output.shape[:3])).tolist():
        length = int(layout.lengths[sequence])
        ancestors = range(query + 1)
        if layout.tree_mask is not None:
            ancestors = layout.tree_mask[sequence, query].nonzero()[:, 0].tolist()
        entries = [*range(length), *(length + ancestor for ancestor in ancestors)]
        if options.window is not None:
            entries = entries[-options.window :]

        slot = layout.slots[sequence]
        kv_head = head // (num_heads // NUM_KV_HEADS)
        scores = keys[slot, kv_head, entries] @ queries[sequence, query, head] * options.scale
        if options.soft_cap is not None:
            scores = options.soft_cap * (scores / options.soft_cap).tanh()
        denominator = scores.exp().sum() + (0 if options.sinks is None else options.sinks[head].exp())
        output[sequence, query, head] = scores.exp() / denominator @ values[slot, kv_head, entries]
    return output


def with_nan_where_unfilled(cache, layout):
    filled = torch.zeros(len(cache), dtype=torch.long, device=DEVICE)
    filled[layout.slots] = layout.lengths + layout.num_step_entries
    is_unfilled = torch.arange(cache.shape[2], device=DEVICE) >= filled[:, None]
    return cache.masked_fill(is_unfilled[:, None, :, None], torch.nan)


def assert_fused_equals_reference(fused, case, split_counts):
    queries, keys, values, layout, options = case
    expected = attention_reference(queries.double(), keys.double(), values.double(), layout, options)
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[queries.dtype]

    keys = with_nan_where_unfilled(keys, layout)
    values = with_nan_where_unfilled(values, layout)
    for num_splits in split_counts:
        actual = fused(queries, keys, values, layout, options, num_splits=num_splits)
        assert actual.dtype == queries.dtype
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_reference_equals_a_naive_loop(kind, options):
    case = random_case(kind, dtype=torch.float64, **OPTIONS[options])
    torch.testing.assert_close(attention_reference(*case), naive_attention(*case))


@pytest.mark.parametrize("width", [81, 1000])
def test_the_hosts_hints_change_nothing(width):
    queries, keys, values, layout, options = random_case("tree")
    layout = replace(layout, slots=torch.arange(1, 4, device=DEVICE))
    expected = attention_reference(queries, keys, values, layout, options)

    keys[:, :, width:] = torch.nan
    hinted = replace(layout, width=width, first_slot=1)
    torch.testing.assert_close(attention_reference(queries, keys, values, hinted, options), expected)


def test_layers_with_different_windows_share_a_layout():
    queries, keys, values, layout, options = random_case("tree")
    for window in (None, 2, 3, None, 2):
        case = (queries, keys, values, layout, replace(options, window=window))
        torch.testing.assert_close(attention_reference(*case), naive_attention(*case))
    assert layout.windowed_tree_mask(2) is layout.windowed_tree_mask(2)
    assert layout.windowed_tree_mask(6) is layout.tree_mask


@pytest.mark.parametrize("kind", ["causal", "level"])
@pytest.mark.parametrize("options", ["plain", "all"])
def test_a_captured_reference_follows_the_layouts_tensors(kind, options):
    queries, keys, values, layout, options = random_case(kind, **OPTIONS[options])
    _, replay = recorder.capture(
        Counter(), lambda: attention_reference(queries, keys, values, replace(layout), options)
    )
    for tensor in (layout.slots, layout.lengths, layout.positions, layout.tree_mask):
        if tensor is not None:
            tensor.copy_(tensor.roll(1, dims=0))
    torch.testing.assert_close(replay(), naive_attention(queries, keys, values, layout, options))


def test_the_references_operations_do_not_grow_with_the_batch():
    counts = set()
    for batch_size in (2, 9):
        case = random_case("tree", lengths=[5] * batch_size, window=3)
        with recorder.Recorder() as recording:
            attention_reference(*case)
        counts.add(len(recording.operations))
    assert len(counts) == 1


@pytest.mark.parametrize(("kind", "options"), [case for case in CASES if case[1] in ("plain", "long_window", "all")])
def test_fused_equals_reference(fused, kind, options):
    case = random_case(kind, lengths=(0, 45), num_queries=5, group_size=2, **OPTIONS[options])
    assert_fused_equals_reference(fused, case, split_counts=[1] if options == "long_window" else [1, 2])


@pytest.mark.parametrize(
    ("sizes", "group_size"), [((80, 80), 7), ((96, 96), 1), ((146, 146), 3), ((192, 128), 1), ((256, 256), 2)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_fused_takes_any_head_size(fused, sizes, group_size, dtype):
    case = random_case("tree", lengths=[35], num_queries=3, sizes=sizes, group_size=group_size, dtype=dtype)
    assert_fused_equals_reference(fused, case, split_counts=[2])


@pytest.mark.parametrize(("kind", "window", "num_splits"), [("causal", None, 1), ("causal", 20, 2), ("tree", 20, 1)])
def test_fused_takes_a_chunk_of_many_blocks(fused, kind, window, num_splits):
    case = random_case(kind, lengths=[21], num_queries=90, dtype=torch.float16, window=window)
    assert_fused_equals_reference(fused, case, split_counts=[num_splits])


def test_fused_splits_a_long_context_and_skips_what_is_before_the_window(fused):
    queries, keys, values, layout, options = random_case("single", lengths=[900], dtype=torch.float16, window=400)
    expected = attention_reference(queries, keys, values, layout, options)
    values[:, :, :501] = torch.nan
    torch.testing.assert_close(fused(queries, keys, values, layout, options), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("options", ["plain", "soft_cap", "sinks"])
def test_a_query_that_sees_nothing_gets_zeros(fused, options):
    queries, keys, values, layout, options = random_case("tree", lengths=[0], num_queries=2, **OPTIONS[options])
    layout.tree_mask[:, 1] = False
    case = (queries, keys, values, layout, options)
    for output in (attention_reference(*case), fused(*case, num_splits=1), fused(*case, num_splits=2)):
        assert not output[:, 1].any()


@pytest.mark.slow
def test_the_fused_kernel_passes_its_trial(fused):
    assert triton_unsupported_reason(lambda: fused_agrees(DEVICE, torch.float16, head_size=6, group_size=1)) is None


@pytest.mark.parametrize("fault", ["window", "soft_cap", "sinks", "slots", "tree_mask", "merge", "nan"])
def test_the_trial_rejects_a_wrong_kernel(fused, monkeypatch, fault):
    def wrong_kernel(queries, keys, values, layout, options, num_splits):
        if fault in ("window", "soft_cap", "sinks"):
            options = replace(options, **{fault: None})
        if fault == "slots":
            layout = replace(layout, first_slot=0)
        if fault == "tree_mask":
            layout = replace(layout, tree_mask=None)
        factor = {"merge": num_splits, "nan": torch.nan}.get(fault, 1)
        return factor * attention_reference(queries.float(), keys.float(), values.float(), layout, options)

    monkeypatch.setattr("specalign.kernels.attention_triton.attention_fused", wrong_kernel)
    assert "disagrees" in triton_unsupported_reason(lambda: fused_agrees(DEVICE, torch.bfloat16, 64, 4))


@pytest.mark.parametrize("unsupported_reason", [None, "no compiler"])
def test_cuda_gets_the_fused_kernel_or_the_reason(fused, monkeypatch, unsupported_reason):
    monkeypatch.setattr("specalign.kernels.attention.triton_unsupported_reason", lambda _: unsupported_reason)
    expected = (
        (attention_reference, KernelPath("pytorch", unsupported_reason))
        if unsupported_reason
        else (fused, KernelPath("triton"))
    )
    assert choose_attention.__wrapped__(torch.device("cuda"), torch.bfloat16, 128, 4) == expected
    assert "float64" in choose_attention.__wrapped__(torch.device("cuda"), torch.float64, 128, 4)[1].reason
    assert "needs CUDA" in choose_attention(torch.device("cpu"), torch.float32, 128, 4)[1].reason


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("sizes", "group_size"), [((64, 64), 8), ((128, 128), 7), ((192, 128), 1), ((256, 256), 2)])
def test_fused_at_full_size(fused, dtype, sizes, group_size):
    assert choose_attention(DEVICE, dtype, sizes[0], group_size) == (fused, KernelPath("triton"))
    for kind, num_queries in (("single", 1), ("tree", 60), ("causal", 2048)):
        case = random_case(kind, (0, 5000), num_queries, sizes, group_size, dtype)
        assert_fused_equals_reference(fused, case, split_counts=(None, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("use_fused", [False, True])
def test_a_cuda_graph_follows_the_lengths(fused, use_fused):
    attention = fused if use_fused else attention_reference
    queries, keys, values, layout, options = random_case(
        "tree", lengths=(0, 900, 4000), sizes=(128, 128), dtype=torch.bfloat16, window=1000
    )
    attention(queries, keys, values, replace(layout), options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attention(queries, keys, values, replace(layout), options)

    for tensor in (layout.lengths, layout.positions, layout.tree_mask):
        tensor.copy_(tensor.roll(1, dims=0))
    graph.replay()
    expected = naive_attention(queries.float(), keys.float(), values.float(), layout, options)
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=3e-2)
