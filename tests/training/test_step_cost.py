"""What a training step costs: its operations and its memory."""

from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from step_cost import count_operations, peak_step_bytes, split_into_examples

from specalign.kernels import anchor_attention_reference
from specalign.kernels.keyed_random import keyed_uniforms

ATTENDING = ["eagle3", "eagle1", "dspark"]


@pytest.fixture(scope="module")
def long_target(tmp_path_factory):
    sizes = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "intermediate_size": 16}
    return tiny.load(tiny.make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 16, **sizes))


def losses(trainer, schedule, examples):
    return [metrics[key] for _, metrics in trainer.steps(examples, schedule) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("drafter", ["distill", "medusa", *ATTENDING])
def test_the_operations_do_not_depend_on_the_examples_in_a_packed_row(zoo, drafter):
    counts = []
    for num_examples in (2, 16):
        examples = split_into_examples(192, num_examples, tiny.NUM_TOKENS)
        settings = {"packing": True, "max_length": 192, "batch_size": num_examples, "max_steps": 2}
        trainer, schedule = tiny.make_trainer(drafter, zoo.target("llama"), examples, zoo.draft("llama"), **settings)
        counts.append(count_operations(trainer, schedule, examples))

    assert counts[0] == counts[1] != Counter()


@pytest.mark.parametrize("drafter", ATTENDING)
def test_the_losses_equal_those_of_the_reference_attention(zoo, drafter, monkeypatch):
    examples = split_into_examples(600, 3, tiny.NUM_TOKENS)

    def train():
        settings = {"packing": True, "max_steps": 3, "learning_rate": 1e-3}
        return losses(*tiny.make_trainer(drafter, zoo.target("llama"), examples, **settings), examples)

    fused = train()
    monkeypatch.setattr(
        "specalign.drafters.common.anchors.choose_anchor_attention",
        lambda *_, **__: (anchor_attention_reference.attend, None),
    )
    assert fused == pytest.approx(train(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["eagle3", "dspark"])
def test_memory_is_linear_in_the_length_of_a_row(long_target, drafter):
    def peak_bytes(length):
        examples = split_into_examples(length, 1, tiny.NUM_TOKENS)
        options = {"method_options": {"vocab_size": 20, "grouped_attention": False}, "max_steps": 1}
        return peak_step_bytes(
            *tiny.make_trainer(drafter, long_target, examples, max_length=length, **options), examples
        )

    assert peak_bytes(4096) <= 4.5 * peak_bytes(1024)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["eagle3", pytest.param("dspark", marks=pytest.mark.exhaustive)])
def test_a_compiled_step_has_the_same_losses_and_compiles_once_for_all_lengths(zoo, drafter):
    examples = [
        example.truncated(len(example.input_ids) - 3 * index) for index, example in enumerate(zoo.rows("llama"))
    ]

    def make_trainer(**settings):
        settings |= {"batch_size": 1, "max_steps": 4, "learning_rate": 1e-3}
        return tiny.make_trainer(drafter, zoo.target("llama"), examples, **settings)

    torch.compiler.reset()
    trainer, schedule = make_trainer(compile=True, gradient_checkpointing=drafter == "dspark")
    assert str(trainer.step_path) == "compiled"
    graph_counts = torch._dynamo.utils.counters["stats"]
    num_graphs = graph_counts["unique_graphs"]

    with torch._dynamo.error_on_graph_break(True):
        steps = trainer.steps(examples, schedule)
        metrics = [next(steps)[1]]
        assert graph_counts["unique_graphs"] >= num_graphs + 4
        with torch.compiler.set_stance("fail_on_recompile"):
            metrics += [step_metrics for _, step_metrics in steps]

    compiled = [step_metrics[key] for step_metrics in metrics for key in ("loss", "grad_norm")]
    assert compiled == pytest.approx(losses(*make_trainer(), examples), rel=1e-3)


def test_keyed_uniforms_are_uniform_and_uncorrelated():
    values = keyed_uniforms(np.arange(4, dtype=np.uint64).repeat(100), np.tile(np.arange(100), 4), 500, "cpu").double()
    assert values.min() >= 0 and values.max() < 1
    assert (values.histc(10, 0, 1) / values.numel() - 0.1).abs().max() < 0.003
    for shifted in (values.roll(1, 0), values.roll(100, 0), values.roll(1, 1)):
        assert torch.corrcoef(torch.stack([values.flatten(), shifted.flatten()]))[0, 1].abs() < 0.01
