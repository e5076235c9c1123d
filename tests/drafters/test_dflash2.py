"""Tests DFlash 2's convolutions and selector. tests/engines compares them with vLLM and with speculators."""

import itertools
import json

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.methods.dspark.layers import DynamicConvolutions
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import Acceptance


def logits(zoo, folder):
    target = zoo.target("llama")
    return tiny.forced_logits(
        StoredDrafter.open(folder).load(target), target, zoo.rows("llama")[0].input_ids, [9, 12], 4
    )


def train(zoo, folder, steps, **options):
    return tiny.train(folder, "dflash2", zoo.target("llama"), zoo.rows("llama"), steps=steps, **options)[1]


@torch.no_grad()
@pytest.mark.parametrize(("num_taps", "num_slots"), [(2, 5), (3, 4), (4, 2)])
def test_a_convolution_is_its_formula_and_stays_inside_its_block(num_taps, num_slots):
    torch.manual_seed(0)
    convolutions = DynamicConvolutions(hidden_size=6, num_taps=num_taps, group_size=3)
    states = torch.randn(2, num_slots, 6)
    assert torch.equal(convolutions(states, convolutions.group_kernels(states), side=1), states)

    for parameter in convolutions.parameters():
        parameter.normal_()
    kernels = convolutions.group_kernels(torch.randn_like(states))
    expected = torch.zeros_like(states)
    for block, slot, channel, tap in itertools.product(range(2), range(num_slots), range(6), range(num_taps)):
        if tap <= slot:
            weight = convolutions.base_kernel[1, tap, channel] + kernels[block, slot, 1, tap, channel // 3]
            expected[block, slot, channel] += weight * states[block, slot - tap, channel]
    torch.testing.assert_close(convolutions(states, kernels, side=1), expected)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_validation_acceptance_is_the_decoders(zoo, family):
    trainer, folder = zoo.trained(family, "dflash2")
    target = zoo.target(family)
    examples = zoo.rows(family) + tiny.answered(target, tiny.random_prompts(2, seed=4))
    decoder = Decoder(target, StoredDrafter.open(folder).load(target), DraftShape.chain(3))
    outputs = [decoder.decode(example.prompt_ids, 24, SamplingParams()) for example in examples]

    live = Acceptance.of([round_ for output in outputs for round_ in output.rounds])
    replayed = trainer.validate(examples, 3)
    assert (replayed.accepted_length, replayed.acceptance_by_position) == (live.accepted_length, live.by_position)


@pytest.mark.parametrize("shape", [4, "tree:10x3"])
def test_greedy_output_equals_transformers(zoo, shape):
    decoder = SpeculativeDecoder.from_pretrained(
        zoo.folder("llama"), zoo.trained("llama", "dflash2")[1], shape, device="cpu"
    )
    prompts = [zoo.rows("llama")[0].prompt_ids, tiny.random_prompts(1, seed=9)[0]]
    seen, unseen = (decoder.generate(prompt, 30) for prompt in prompts)

    expected = [tiny.reference_answer(zoo.reference("llama"), prompt, 30) for prompt in prompts]
    assert [seen.token_ids, unseen.token_ids] == expected
    assert seen.accepted_length > 1.2 and unseen.acceptance_rate < 1


def test_the_selector_alone_improves_on_its_candidates(zoo):
    """With the rest of the drafter frozen and untrained, only the selector can tell which candidate follows."""
    rows = zoo.rows("llama")
    trainer, schedule = tiny.make_trainer(
        "dflash2", zoo.target("llama"), rows, method_options={"selector_top_k": 200}, max_steps=40, learning_rate=0.1
    )
    trainer.parameters = {name: weight for name, weight in trainer.parameters.items() if "selector" in name}
    before = trainer.validate(rows, 3).accepted_length
    list(trainer.steps(rows, schedule))
    assert trainer.validate(rows, 3).accepted_length > before + 0.5


@pytest.mark.parametrize("options", [{"train_convolutions": False}, {"selector_weight": 0}], ids=str)
def test_either_addition_can_be_left_untrained(zoo, tmp_path, options):
    folder = train(zoo, tmp_path, steps=2, method_options=options)
    tensors = load_file(folder / "model.safetensors")
    assert tensors["layers.0.mlp_conv.kernel_projection.weight"].any() == ("train_convolutions" not in options)
    assert tensors["candidate_selector.successor_codebook"].any() == ("selector_weight" not in options)
    assert (logits(zoo, folder).isfinite().sum(-1) == 16).all()


def test_a_dflash_becomes_a_dflash2_with_the_same_best_tokens(zoo, tmp_path):
    _, dflash = zoo.trained("llama", "dflash")
    trainer, _ = tiny.make_trainer("dflash2", zoo.target("llama"), zoo.rows("llama"), start=dflash)
    trainer.module.save(tmp_path)
    torch.testing.assert_close(logits(zoo, tmp_path).topk(16), logits(zoo, dflash).topk(16), atol=1e-4, rtol=0)

    with pytest.raises(UserError, match="Only a DFlash with the whole vocabulary"):
        tiny.make_trainer("dflash2", zoo.target("llama"), zoo.rows("llama"), start=zoo.trained("llama", "dspark")[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector_rank": None}, "only some of"),
        ({"input_embedding_scale": 8.0}, "scale on its embeddings"),
        ({"final_logit_softcapping": 30.0}, "cap on its logits"),
    ],
)
def test_what_cannot_be_imported_is_named(zoo, tmp_path, changes, message):
    _, checkpoint = zoo.trained("llama", "dflash2")
    config, tensors = read_portable(checkpoint)
    write_portable(tmp_path, config, tensors)
    assert torch.equal(logits(zoo, tmp_path), logits(zoo, checkpoint))

    write_portable(tmp_path, config | {"dflash_config": config["dflash_config"] | changes}, tensors)
    with pytest.raises(UserError, match=message):
        logits(zoo, tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dspark.conv_group_size=48", "must divide"),
        ("dspark.vocab_size=100", "must be null"),
        ("serve=llamacpp", "no GGUF"),
    ],
)
def test_bad_settings_are_refused_before_generating(zoo, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        tiny.command(
            f"run_dir={tmp_path}",
            f"target.model={zoo.folder('llama')}",
            "stage=dspark",
            "dspark.variant=dflash2",
            setting,
        )
    assert not (tmp_path / "corpus").exists()


@pytest.mark.slow
def test_engines_serve_it_as_their_dflash(zoo, tmp_path):
    export = tiny.export_drafters(tmp_path, zoo.folder("llama"), ["dflash2"]) / "export" / "dflash2"
    drafter = {"method": "dflash", "model": str(export), "num_speculative_tokens": 4}
    assert json.loads(runs.card_command(export, "vLLM")[-1]) == drafter
    assert "DFLASH" in runs.card_command(export, "SGLang")
    assert not (export / "llamacpp").exists()
