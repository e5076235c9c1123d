"""Tests draft models that are derived from the target, and on-policy distillation."""

import shutil

import gguf
import pytest
import runs
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from specalign import SpeculativeDecoder, UserError
from specalign.cli.compose import compose_command
from specalign.data.batches import make_batch
from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.methods.distill.on_policy import drafted_batch
from specalign.drafters.stored import StoredDrafter
from specalign.kernels.int8 import rounded
from specalign.kernels.linear import PanelLinear
from specalign.kernels.loss import Loss
from specalign.target.derived import write_derived


@pytest.fixture
def command(zoo, tmp_path):
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", "generate.max_new_tokens=8"]
    common += [f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 10)}", "eval.max_new_tokens=16"]
    return lambda *more: tiny.command(*common, "train.max_steps=2", *more)


def weight_types(folder, target):
    layers = StoredDrafter.open(folder).load(target).draft.model.modules()
    return {layer.dtype for layer in layers if isinstance(layer, PanelLinear)}


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "adapter"])
def test_a_draft_of_some_layers_is_the_target_without_the_others(zoo, tmp_path, family):
    target = tiny.load(zoo.folder(family), layers="stock")
    ids = torch.tensor([zoo.rows(family)[0].input_ids])
    write_derived(target.source, [1, 3], False, tmp_path)
    for index in (0, 2):
        target.layers[index].register_forward_hook(lambda _, inputs, __: inputs[0])
    torch.testing.assert_close(tiny.load(tmp_path)(ids).logits, target(ids).logits, atol=1e-4, rtol=1e-4)


@tiny.needs_x86
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_quantised_copy_runs_in_8_bits_and_is_nearly_always_right(zoo, tmp_path, family):
    target = zoo.target(family)
    prompt = zoo.rows(family)[0].prompt_ids
    write_derived(target.source, None, True, tmp_path)
    assert weight_types(tmp_path, target) == {torch.int8}
    result = SpeculativeDecoder.from_pretrained(zoo.folder(family), tmp_path, 3, device="cpu").generate(prompt, 40)
    assert result.token_ids == tiny.reference_answer(zoo.reference(family), prompt, 40)
    assert result.accepted_length > 2.5


def test_a_quantised_copy_is_measured_untrained_and_says_where_it_gains_nothing(command, tmp_path, caplog, capsys):
    command("stage=plan", "draft.quantise=true", "plan.measure=false")
    assert not (tmp_path / "run/drafts").exists()
    assert "little to learn" in caplog.text
    assert "derived draft" in capsys.readouterr().out
    command("stage=evaluate", "draft.quantise=true", "target.linear_kernel=stock")
    (result,) = [result for result in runs.report(tmp_path / "run")["results"] if result["method"] == "distill"]
    assert (result["step"], result["matches_plain"]) == (0, 1)
    assert result["accepted_length"] > 2
    assert "no faster for fitting 8 bits" in caplog.text


@tiny.needs_x86
def test_a_derived_draft_is_distilled_and_exported_after_its_run_has_moved(zoo, command, tmp_path):
    command("stage=distill", "draft.num_layers=2", "draft.quantise=true")
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    tiny.command(f"run_dir={moved}", "stage=export")
    export = moved / "export" / "distill"
    assert StoredDrafter.open(export).config["num_hidden_layers"] == 2
    assert len(list(moved.glob("drafts/*"))) == 1
    assert weight_types(export, zoo.target("llama")) == {torch.int8}
    # Trained from rounded weights, the changes would mostly round back to nothing.
    (base,) = [load_file(file)["model.layers.0.mlp.up_proj.weight"] for file in moved.glob("drafts/*/*.safetensors")]
    assert not torch.equal(base, rounded(base))
    tiny.command(
        f"run_dir={moved}",
        "stage=plan",
        "plan.measure=false",
        "name=more",
        "methods=[distill]",
        f"train.warm_start={export}",
    )
    assert "in 16 bits" in (export / "README.md").read_text()
    assert not runs.card_command(export, "vLLM")
    tensors = gguf.GGUFReader(export / "llamacpp" / "drafter.gguf").tensors
    assert {tensor.tensor_type.name for tensor in tensors if len(tensor.shape) == 2} == {"Q8_0"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("draft.layers=[0,4]", "from 0 to 3"),
        ("draft.layers=[]", "from 0 to 3"),
        ("draft.num_layers=5", "has 4"),
        ("draft.num_layers=2 draft.layers=[1]", "not both"),
        ("draft.quantise=true serve=vllm", "in 16 bits"),
        ("draft.quantise=true data.path=typo.jsonl", "typo.jsonl"),
        ("distill.on_policy_fraction=2", "from 0 to 1"),
    ],
)
def test_a_draft_that_cannot_be_made_is_refused(command, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        command(*settings.split())
    assert not (tmp_path / "run").exists()


def test_a_layer_cannot_take_the_place_of_another_kind(command, tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "mlp_only_layers": [0, 1]}
    target = tiny.make_model(tmp_path / "mixed", "qwen3_moe", **experts)
    command("stage=plan", "plan.measure=false", f"target.model={target}", "draft.num_layers=3")
    with pytest.raises(UserError, match=r"Layer 3 of .* cannot be the draft's layer 1"):
        command("stage=plan", f"target.model={target}", "draft.num_layers=2")


def test_a_new_choice_of_draft_model_replaces_the_runs_saved_one(zoo, command, tmp_path):
    def draft(*more):
        settings = compose_command([f"run_dir={tmp_path}/run", *more]).config.draft
        return settings.layers, settings.num_layers, settings.quantise

    command("stage=generate", "draft.num_layers=2", "draft.quantise=true")
    assert draft() == (None, 2, True)
    assert not (tmp_path / "run" / "drafts").exists()
    assert draft("draft.layers=[0,1]") == ([0, 1], None, True)
    assert draft(f"draft.model={zoo.draft('llama')}") == (None, None, False)


def test_on_policy_answers_are_the_drafts_and_their_labels_the_targets(zoo):
    target = zoo.target("llama")
    draft = tiny.load(zoo.draft("llama"))
    examples = zoo.rows("llama")[:2]
    stored = make_batch(examples, (), ModelHiddenStates(target))
    context = LossContext(target.head, ModelHiddenStates(target), Loss(kl=1), chunk_size=7, seed=3)

    batch = drafted_batch(draft, stored, context)
    assert [example.prompt_ids for example in batch.examples] == [example.prompt_ids for example in examples]

    target_logits = batch.at_labels(target(batch.input_ids).logits)
    draft_logits = batch.at_labels(draft(batch.input_ids).logits)
    assert torch.equal(batch.labels, target_logits.argmax(-1))

    answers = torch.tensor(
        [token for example in batch.examples for token in example.input_ids[len(example.prompt_ids) :]]
    )
    assert F.cross_entropy(draft_logits, answers) < F.cross_entropy(target_logits, answers) / 3


def test_only_the_last_steps_are_on_policy_and_they_teach_the_draft(zoo):
    # Accumulation rounds the weights differently. With these prompts, that changes none of the sampled tokens.
    examples = tiny.answered(zoo.target("llama"), tiny.random_prompts(4, seed=1))

    def losses(fraction, **train):
        options = {"on_policy_fraction": fraction}
        trainer, schedule = tiny.make_trainer(
            "distill", zoo.target("llama"), examples, zoo.draft("llama"), options, max_steps=6, **train
        )
        before = trainer.validate(examples, 3).loss
        curve = [metrics["loss"] for _, metrics in trainer.steps(examples, schedule)]
        assert trainer.validate(examples, 3).loss < 0.95 * before
        return curve

    off_policy = losses(0)
    phased = losses(0.5)
    is_same = [first == second for first, second in zip(off_policy, phased, strict=True)]
    assert is_same == [True] * 3 + [False] * 3
    assert losses(0.5, batch_size=2, accumulation_steps=2) == pytest.approx(phased, rel=1e-3)
    losses(1, precision="bf16", gradient_checkpointing=True)
