"""Tests `draft.compress`: int8 weights and the LM head's shortlist."""

from dataclasses import replace

import pytest
import tiny
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM

from specalign import SpeculativeDecoder, UserError
from specalign.cli.compose import compose_command
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.linear import PanelLinear
from specalign.kernels.native import NativeKernel, load_native
from specalign.kernels.shortlist import MIN_VOCAB_SIZE, ShortlistHead
from specalign.target.base_runner import BaseRunner
from specalign.target.model_output import ModelOutput

pytestmark = pytest.mark.skipif(not isinstance(load_native(), NativeKernel), reason="needs the native kernel")

DRAFTERS = ["eagle3", "dflash", "medusa", "distill"]
# The smallest sizes at which matrices are rounded and a head gets a shortlist.
SIZES = {"hidden_size": 256, "vocab_size": MIN_VOCAB_SIZE, "num_hidden_layers": 2, "initializer_range": 0.05}


def head_with_a_few_strong_directions(vocab_size, width):
    torch.manual_seed(0)
    rank = width // 8
    weight = torch.randn(vocab_size, rank) @ torch.randn(rank, width) / rank**0.5 + 0.5 * torch.randn(vocab_size, width)
    sizes = torch.rand(width) + 0.5
    return weight + 3, sizes, torch.randn(7, 9, width) * sizes


@pytest.mark.parametrize(("vocab_size", "width"), [(MIN_VOCAB_SIZE, 64), (3 * MIN_VOCAB_SIZE + 5, 107)])
def test_the_shortlist_has_the_best_tokens_with_their_true_logits(vocab_size, width):
    weight, sizes, states = head_with_a_few_strong_directions(vocab_size, width)
    expected = states @ (weight - weight.mean(0)).T

    logits = ShortlistHead(weight, sizes)(states)

    errors = (logits - expected).abs() / expected.std()
    assert (errors.gather(-1, expected.topk(3).indices) < 0.05).float().mean() > 0.98
    assert errors[..., :1024].max() < 0.1
    # Most logits are estimates, so the head has not been computed in full.
    assert errors[..., 1024:].median() > 0.1


def test_the_shortlist_takes_no_rows_and_rows_that_are_not_finite():
    weight, sizes, states = head_with_a_few_strong_directions(MIN_VOCAB_SIZE, 64)
    head = ShortlistHead(weight, sizes)
    spoilt = states[0].index_fill(0, torch.tensor([0]), torch.nan)

    assert head(states[:0]).shape == (0, 9, MIN_VOCAB_SIZE)
    assert torch.equal(head(spoilt)[1:], head(states[0])[1:])


class Bench:
    """Holds a target, and a briefly trained drafter of each kind."""

    def __init__(self, root):
        self.folder = tiny.make_model(root / "target", **SIZES)
        self.reference = AutoModelForCausalLM.from_pretrained(self.folder)
        self.target = tiny.load(self.folder)
        self.rows = tiny.answered(self.target, tiny.random_prompts(2), length=12)
        # The same weights with flatter logits, so that only sampled drafts are ever rejected.
        draft = tiny.make_model(root / "draft", sharpness=1.5, **SIZES)
        self.checkpoints = {}
        for name in DRAFTERS:
            options = {"learning_rate": 1e-4} if name == "distill" else {"vocab_size": None, "learning_rate": 2e-3}
            _, self.checkpoints[name] = tiny.train(
                root, name, self.target, self.rows, draft, steps=8, method_options=options
            )

    def decoder(self, name, shape, is_compressed=True):
        self.target.placement = replace(self.target.placement, compresses_drafters=is_compressed)
        proposer = StoredDrafter.open(self.checkpoints[name]).load(self.target)
        return Decoder(self.target, proposer, DraftShape.parse(shape), costs=tiny.COSTS)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("compression"))


def layers_of(decoder):
    (proposer,) = decoder.policy.proposers
    return dict((getattr(proposer, "module", None) or proposer.draft.model).named_modules())


def int8_names(decoder):
    layers = layers_of(decoder).items()
    return {name for name, layer in layers if isinstance(layer, PanelLinear) and layer.dtype is torch.int8}


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_compressed_drafter_gives_the_targets_answer_in_about_as_many_rounds(bench, name):
    prompt = bench.rows[0].prompt_ids
    stored = bench.decoder(name, 3, is_compressed=False)
    compressed = bench.decoder(name, 3)
    expected = tiny.reference_answer(bench.reference, prompt, length=12, eos_token_id=None)

    before, after = (decoder.decode(prompt, 12, SamplingParams()) for decoder in (stored, compressed))
    adaptive = bench.decoder(name, "auto+lookup").decode(prompt, 12, SamplingParams())

    assert after.token_ids == adaptive.token_ids == expected
    assert len(after.rounds) <= len(before.rounds) + 1 < 11
    assert int8_names(compressed) and "fc" not in int8_names(compressed) and not int8_names(stored)
    assert "fc" not in layers_of(compressed) or layers_of(compressed)["fc"].dtype is torch.bfloat16
    assert isinstance(layers_of(compressed)["lm_head"], ShortlistHead) == (name in ("eagle3", "dflash"))
    assert bench.target.head.lm_head.dtype is not torch.int8


def test_the_checks_on_loading_allow_for_rounded_inputs_only_in_a_compressed_draft_model(bench, monkeypatch):
    """In a deep model with outlier channels, rounding to int16 makes two kernels differ by more than fp32 would."""
    forward_step = BaseRunner.forward_step
    error = 0.004

    def with_error(*args, **kwargs):
        output = forward_step(*args, **kwargs)
        return ModelOutput((1 + error) * output.logits, output.hidden_states)

    monkeypatch.setattr(BaseRunner, "forward_step", with_error)
    assert bench.decoder("distill", 3).policy.proposers[0].draft.layer_path.name == "native"
    with pytest.raises(UserError, match="cannot roll back"):
        bench.decoder("distill", 3, is_compressed=False)

    error = 0.02
    with pytest.raises(UserError, match="cannot roll back"):
        bench.decoder("distill", 3)


@pytest.mark.parametrize("name", ["eagle3", "distill"])
def test_samples_follow_the_target(bench, name):
    """The second token is the first that is drafted. With top-k, few pairs of tokens are possible."""
    prompt = bench.rows[0].prompt_ids
    top_k = 4
    num_samples = 600

    def next_tokens(token_ids):
        top = bench.reference(torch.tensor([token_ids])).logits[0, -1].detach().double().topk(top_k)
        return zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True)

    exact = {(first, second): p * q for first, p in next_tokens(prompt) for second, q in next_tokens([*prompt, first])}
    requests = [Request(prompt, 3, SamplingParams(2.0, top_k=top_k), seed=seed) for seed in range(num_samples)]
    outputs = bench.decoder(name, 1).decode_all(requests, batch_size=100)

    pairs = [tuple(output.token_ids[:2]) for output in outputs]
    assert {output.rounds[0].accepted for output in outputs} == {0, 1}
    assert chisquare([pairs.count(pair) for pair in exact], [p * num_samples for p in exact.values()]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "compressed"),
        ({"compress_drafters": False}, "stored (as requested)"),
        ({"linear_kernel": "stock"}, "stored (only the native CPU kernel reads int8)"),
    ],
)
def test_the_api_says_what_it_runs(bench, options, path):
    decoder = SpeculativeDecoder.from_pretrained(bench.folder, bench.checkpoints["eagle3"], 2, device="cpu", **options)

    assert decoder.kernel_path["drafters"] == path
    assert bool(int8_names(decoder._decoder)) == (path == "compressed")


def test_the_api_says_which_drafters_it_cannot_compress(bench):
    def path(*drafters):
        return SpeculativeDecoder.from_pretrained(bench.folder, list(drafters), device="cpu").kernel_path["drafters"]

    assert path("layers:1") == "stored (layers:N uses the weights of the target)"
    assert path("layers:1", bench.checkpoints["eagle3"]).startswith("partly compressed (layers:N")


@pytest.mark.parametrize(
    ("settings", "is_compressed"),
    [
        ([], True),
        (["serve=vllm"], False),
        (["target.engine=vllm"], False),
        (["draft.compress=false"], False),
        (["serve=vllm", "draft.compress=true"], True),
    ],
)
def test_figures_for_an_engine_are_of_the_stored_weights(tmp_path, settings, is_compressed):
    assert compose_command([f"run_dir={tmp_path}", *settings]).config.compresses_drafters == is_compressed
