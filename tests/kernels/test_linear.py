"""The packed linear layers against `F.linear`, and the choice between them."""

import pytest
import torch
import torch.nn.functional as F
from tiny import RUNNABLE, needs_x86
from torch import nn
from transformers.pytorch_utils import Conv1D

from specalign import UserError
from specalign.kernels.int8 import rounded
from specalign.kernels.linear import LinearPath, OneDnnLinear, PanelLinear, choose_linear_path
from specalign.kernels.native import NativeUnavailable, load_native

CPU = torch.device("cpu")


@pytest.mark.parametrize("kernel", [*RUNNABLE, "onednn"])
@pytest.mark.parametrize("stored", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("out_features", "in_features"), [(1, 1), (17, 3), (33, 65), (96, 40), (20, 15), (50, 9001)])
def test_packed_layers_equal_the_reference(kernel, stored, out_features, in_features):
    torch.manual_seed(0)
    weight = torch.randn(out_features, in_features)
    bias = torch.randn(out_features)
    weight = rounded(weight) if stored is torch.int8 else weight.to(stored).float()
    if kernel == "onednn":
        layer = OneDnnLinear(weight, bias)
    else:
        layer = PanelLinear(weight, bias, load_native(kernel), int8=stored is torch.int8)
    assert torch.equal(layer.weight, weight)
    assert getattr(layer, "dtype", stored) == stored

    # With int8 weights, the inputs are rounded to int16, and more coarsely in a wide layer.
    tolerance = 2e-5 if stored is not torch.int8 or kernel == "onednn" else 2e-4 + 1e-7 * in_features
    for num_rows in [*range(15), 25, 131]:
        x = torch.randn(in_features, num_rows, 1).permute(2, 1, 0)
        expected = F.linear(x.double(), weight.double(), bias.double()).float()
        torch.testing.assert_close(layer(x), expected, atol=tolerance * in_features**0.5, rtol=1e-5)


@needs_x86
@pytest.mark.parametrize("may_round", [False, True])
def test_a_row_does_not_depend_on_its_batch(may_round):
    layer = PanelLinear(torch.randn(70, 300), None, load_native(), may_round=may_round)
    x = torch.randn(29, 300)
    assert torch.equal(layer(x), torch.cat([layer(row[None]) for row in x]))


@pytest.mark.parametrize("kernel", RUNNABLE)
def test_integer_sums_do_not_overflow_and_keep_what_is_not_finite(kernel):
    width = 30_001
    layer = PanelLinear(torch.tensor([[1.0], [-1.0]]).expand(2, width), None, load_native(kernel), may_round=True)
    sizes = torch.tensor([[1.0], [-1e20], [1e-20], [0.0]])
    spoilt = torch.ones(2, width)
    spoilt[:, 77] = torch.tensor([torch.nan, torch.inf])

    expected = sizes * torch.tensor([width, -width])
    torch.testing.assert_close(layer(sizes.expand(-1, width)), expected, atol=0, rtol=2e-3)
    assert not layer(spoilt).isfinite().any()


@needs_x86
def test_rounding_uses_the_whole_range_of_int8_and_keeps_a_quantised_weight():
    weight = torch.randn(8, 64)
    half_steps = weight.abs().amax(1, keepdim=True) / 254
    layer = PanelLinear(weight, None, load_native(), may_round=True)
    quantised = PanelLinear(rounded(weight), None, load_native(), int8=True, may_round=True)

    assert layer.dtype is torch.int8 and ((layer.weight - weight).abs() <= 1.001 * half_steps).all()
    assert torch.equal(quantised.weight, rounded(weight))


@needs_x86
def test_weights_are_narrowed_only_without_loss():
    weight = rounded(torch.randn(8, 8))
    assert PanelLinear(weight, None, load_native(), int8=True).dtype == torch.int8
    assert PanelLinear(weight, None, load_native()).dtype == torch.bfloat16
    weight[5, 5] = 1 + 2**-20
    assert PanelLinear(weight, None, load_native(), int8=True).dtype == torch.float32


@needs_x86
@pytest.mark.parametrize("x", [torch.ones(2, 7), torch.ones(2, 8).half(), torch.ones(2, 8, requires_grad=True)])
def test_the_native_kernel_refuses_what_it_cannot_read(x):
    with pytest.raises(TypeError):
        PanelLinear(torch.ones(4, 8), None, load_native())(x)


def test_packing_swaps_both_kinds_of_layer():
    model = nn.Sequential(nn.Linear(5, 7), nn.Sequential(Conv1D(3, 7)))
    x = torch.randn(2, 5)
    expected = model(x)
    LinearPath("onednn").pack(model)
    assert sum(isinstance(module, OneDnnLinear) for module in model.modules()) == 2
    torch.testing.assert_close(model(x), expected)


@needs_x86
def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("specalign.kernels.linear.load_native", load_native.__wrapped__)
    path = choose_linear_path("auto", CPU, torch.float32)
    assert path.name == "onednn" and "C compiler" in str(path)
    with pytest.raises(UserError, match="C compiler"):
        choose_linear_path("native", CPU, torch.float32)


def test_a_failure_to_load_the_native_kernel_is_cached():
    failure = load_native("VSX")
    assert isinstance(failure, NativeUnavailable) and "reports VSX" in failure.reason
    assert load_native("VSX") is failure


def test_other_dtypes_say_why_they_are_not_packed():
    assert str(choose_linear_path("auto", CPU, torch.bfloat16)).startswith("stock (packed weights need float32")
