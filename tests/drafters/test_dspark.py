"""Tests what only DSpark and DFlash have. The tests that run for every drafter cover the rest."""

import json
import shlex

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.loop import Decoder
from specalign.decoding.request import RequestOutput, RoundStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.portable import read_portable, write_portable
from specalign.drafters.methods.dspark import confidence
from specalign.drafters.methods.dspark.config import choose_aux_layer_ids
from specalign.drafters.methods.dspark.proposer import BlockProposer
from specalign.drafters.methods.dspark.settings import Settings
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.calibration import calibration_errors


def logits(zoo, folder):
    target = zoo.target("llama")
    proposer = StoredDrafter.open(folder).load(target)
    return tiny.forced_logits(proposer, target, zoo.rows("llama")[0].input_ids, [9, 12], 4)


def as_deepspec(zoo, folder, without=(), **changes):
    """Saves a drafter in `folder` as DeepSpec would, and returns the checkpoint that it was made from.

    DeepSpec saves the target's config with its own keys added, and copies of the embedding and the LM head.
    """
    target = zoo.target("llama")
    trained_folder = folder.with_name("trained")
    checkpoint = trained_folder / "dspark" / "step-3"
    if not checkpoint.exists():
        tiny.train(trained_folder, "dspark", target, zoo.rows("llama"), method_options={"vocab_size": None}, steps=3)
    config, tensors = read_portable(checkpoint)

    keys = ["architectures", "model_type", "num_hidden_layers", "layer_types", "block_size", "mask_token_id"]
    keys += ["target_layer_ids", "markov_rank", "markov_head_type", "enable_confidence_head"]
    target_config = json.loads((zoo.folder("llama") / "config.json").read_text())
    deepspec_config = target_config | {key: config[key] for key in keys} | changes

    tensors["embed_tokens.weight"] = target.head.embedding_weight.bfloat16()
    tensors["lm_head.weight"] = target.head.lm_head_weight.clone()
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(without)}
    write_portable(folder, deepspec_config, tensors)
    return checkpoint


@pytest.mark.parametrize(("depth", "aux_layer_ids"), [(2, (1,)), (4, (1, 2, 3)), (36, (2, 26, 35))])
def test_aux_layer_ids_suit_the_targets_depth(depth, aux_layer_ids):
    config = tiny.AutoConfig.for_model("llama", num_hidden_layers=depth)
    assert choose_aux_layer_ids(Settings(**tiny.defaults("method/dspark.yaml")), config) == aux_layer_ids


def test_the_mask_token_never_has_a_zero_embedding(zoo):
    def mask_token_id():
        return tiny.make_trainer("dspark", target, zoo.rows("llama"))[0].module.config["mask_token_id"]

    target = tiny.load(zoo.folder("llama"))
    target.head.embedding_weight.data[mask_token_id()] = 0
    assert target.head.embedding_weight[mask_token_id()].any()


def test_a_deepspec_checkpoint_drafts_as_the_original(zoo, tmp_path, caplog):
    checkpoint = as_deepspec(zoo, tmp_path / "deepspec")
    assert torch.equal(logits(zoo, tmp_path / "deepspec"), logits(zoo, checkpoint))
    assert "not the target's" not in caplog.text
    StoredDrafter.open(tmp_path / "deepspec").load(tiny.load(tiny.make_model(tmp_path / "tuned", seed=4)))
    assert "is not the target's" in caplog.text


def test_deepspecs_dflash_keeps_its_alignment_and_becomes_a_dspark(zoo, tmp_path):
    config, tensors = read_portable(as_deepspec(zoo, tmp_path / "deepspec", ("markov", "confidence"), markov_rank=0))
    tensors["markov_head.markov_w2.weight"].zero_()
    write_portable(tmp_path / "expected", config, tensors)
    common = [f"run_dir={tmp_path}/run", f"target.model={zoo.folder('llama')}", "serve=sglang"]
    tiny.command(*common, "stage=import", f"imported.model={tmp_path}/deepspec")
    tiny.command(*common, "stage=export")
    export = tmp_path / "run" / "export" / "imported"
    assert torch.equal(logits(zoo, export), logits(zoo, tmp_path / "expected"))
    assert "DSPARK" in runs.card_command(export, "SGLang")
    assert (export / "llamacpp" / "drafter.gguf").exists()


def test_dflashs_own_layout_predicts_each_slots_own_position(zoo, tmp_path):
    _, checkpoint = zoo.trained("llama", "dflash")
    config, tensors = read_portable(checkpoint)
    nested_only = {k: v for k, v in config.items() if k not in ("sample_from_anchor", *config["dflash_config"])}
    write_portable(tmp_path, nested_only, tensors)
    assert torch.equal(logits(zoo, tmp_path), logits(zoo, checkpoint))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"markov_head_type": "rnn"}, "rnn Markov head"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "sliding window"),
        ({"model_type": "gemma4_text"}, "gemma4_text layers"),
        ({"target_layer_ids": [1, 9, 17]}, "must ascend from 1 to 3"),
        ({"mask_token_id": 151669}, "mask token"),
    ],
)
def test_what_cannot_be_imported_is_named(zoo, tmp_path, changes, message):
    as_deepspec(zoo, tmp_path / "deepspec", **changes)
    with pytest.raises(UserError, match=message):
        logits(zoo, tmp_path / "deepspec")


@pytest.mark.slow
def test_engines_are_asked_for_the_whole_block(zoo):
    exports = zoo.exported()[0] / "export"
    dspark = exports / "dspark"
    dflash = exports / "dflash"
    for export in (dspark, dflash):
        drafter = {"method": export.name, "model": str(export), "num_speculative_tokens": 4}
        assert json.loads(runs.card_command(export, "vLLM")[-1]) == drafter
        assert f"draft-{export.name} --spec-draft-n-max 4" in shlex.join(runs.card_command(export, "llama.cpp"))
    sglang_command = shlex.join(runs.card_command(dflash, "SGLang"))
    assert f"DFLASH --speculative-draft-model-path {dflash} --speculative-num-draft-tokens 5" in sglang_command
    assert "dspark.vocab_size=null" in (dspark / "README.md").read_text()


def test_the_lm_head_of_a_draft_vocabulary_stays_the_targets(zoo):
    tensors = load_file(zoo.trained("llama", "dspark")[1] / "model.safetensors")
    assert torch.equal(tensors["lm_head.weight"], zoo.target("llama").head.lm_head_weight[tensors["t2d"]])


def test_calibration_recovers_a_known_distortion():
    """Every token after a rejected one is rejected too, and the fit must leave those out."""
    torch.manual_seed(0)
    logits = torch.randn(2, 20_000)
    is_match = torch.rand(2, 20_000) < (0.5 * logits + 1).sigmoid()
    is_match[1] &= is_match[0].roll(1)
    calibration_data = confidence.calibration_data(
        logits, is_match, (2 * logits - 1).sigmoid(), torch.ones_like(is_match)
    )
    fitted = {mode: torch.tensor(fit) for mode, fit in confidence.calibrate(calibration_data).items()}
    expected = {"greedy": torch.tensor([[0.5, 1]] * 2), "sampled": torch.tensor([[2.0, -1]] * 2)}
    torch.testing.assert_close(fitted, expected, atol=0.06, rtol=0)


def test_calibration_error_is_the_gap_in_survival():
    rounds = [RoundStats(2, accepted, accepted + 1) for accepted in (0, 0, 1, 2)]

    def errors(*confidences):
        return calibration_errors([RequestOutput([], "length", rounds, 0, 0, (), confidences)])

    assert errors(*[[0.5, 0.5]] * 4) == [0, 0]
    assert errors(*[[]] * 4) is None
    assert errors(*[[0.9, 1]] * 4) == pytest.approx([0.4, 0.65])
    # Right on average, and wrong in each bin.
    assert errors([1], [1], [0], [0]) == [1]


def test_calibrated_confidence_predicts_acceptance_in_the_decoder(zoo, tmp_path):
    target = zoo.target("llama")
    examples = tiny.answered(target, tiny.random_prompts(16))
    _, folder = tiny.train(tmp_path, "dspark", target, examples, steps=60, optimizer="adamw")
    module = StoredDrafter.open(folder).load(target).module

    def error():
        decoder = Decoder(target, BlockProposer(module, target), DraftShape.chain(3))
        return max(
            calibration_errors([decoder.decode(example.prompt_ids, 24, SamplingParams()) for example in examples])
        )

    calibrated = error()
    del module.config["confidence_calibration"]
    assert calibrated < 0.12
    assert calibrated < error() / 1.5


def test_a_chain_is_cut_to_the_block(zoo):
    decoder = SpeculativeDecoder.from_pretrained(
        zoo.folder("llama"), zoo.trained("llama", "dflash")[1], 9, device="cpu"
    )
    assert decoder.draft_shape == "chain:4"
