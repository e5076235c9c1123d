"""Tests the tuning and the export of the MTP head that a target ships with."""

import json
import shutil
from functools import cache

import architectures
import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_alignment import DEPTH, training_logits
from test_graphs import load_compiled, refilling_requests

from specalign import SpeculativeDecoder, UserError
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.methods.mtp.layout import layout_of
from specalign.drafters.methods.mtp.tensors import read_head
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.target.source import ModelSource
from specalign.training.loop import Trainer

FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe"]
SHORT = ["stage=mtp", "generate.max_new_tokens=8", "train.max_steps=4", "train.num_checkpoints=2", "data.max_rows=8"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: architectures.make_model(tmp_path_factory.mktemp(family), family, shard_size="600KB"))


def tune(run, target, *settings):
    tiny.command(f"run_dir={run}", f"target.model={target}", *SHORT, *settings)


def tune_and_export(run, target, *settings):
    tune(run, target, "train.learning_rate=1e-2", *settings)
    tiny.command(f"run_dir={run}", "stage=export", "export.step=4")
    return run / "export" / "mtp"


def head_of(folder, like=None):
    return read_head(folder, layout_of(ModelSource.find(str(like or folder))))


def rewrite_tensors(folder, change):
    """Replaces the tensors of a model that has one file with `change(tensors)`."""
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_training_logits_equal_drafting_logits_at_every_depth(folder_of, tmp_path, family):
    target = tiny.load(folder_of(family))
    examples = tiny.answered(target, tiny.random_prompts(2))
    options = {"method_options": {"train_experts": True}}
    trainer, checkpoint = tiny.train(tmp_path, "mtp", target, examples, steps=2, **options)
    trained, _ = training_logits(trainer, examples)

    ids = examples[0].input_ids
    offsets = [0, 1, 3, 8, 11, 15, 16]
    anchors = [len(examples[0].prompt_ids) + offset for offset in offsets]
    expected = torch.stack([trained[range(DEPTH), range(offset + 1, offset + 1 + DEPTH)] for offset in offsets])
    for folder in (checkpoint, tiny.export(trainer, checkpoint, tmp_path / "export")):
        drafted = tiny.forced_logits(StoredDrafter.open(folder).load(target), target, ids, anchors, DEPTH)
        torch.testing.assert_close(drafted, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_the_shipped_head_has_the_logits_of_transformers_own(tmp_path, family):
    """vLLM, which we follow, zeroes the first embedding, and transformers does not. Here that embedding is zero."""
    layers = pytest.importorskip("transformers.modeling_layers")
    folder = architectures.make_model(tmp_path, family)
    reference = architectures.load_reference(folder)
    reference._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]
    head = layers.MtpModel.from_pretrained(reference).eval()

    ids = torch.tensor([[5, 80, 33, 200, 17, 64, 9, 12, 40]])
    states = reference.model(ids).last_hidden_state[:, :-1]
    embeddings = reference.model.embed_tokens(ids[:, 1:]).index_fill(1, torch.tensor([0]), 0)
    output = head.forward_layer(0, states, torch.arange(8)[None], None, inputs_embeds=embeddings)

    target = tiny.load(folder)
    proposer = get_method("mtp").load_proposer(folder, target)
    drafted = tiny.forced_logits(proposer, target, [*ids[0].tolist(), 0, 0], anchors=range(2, 9), depth=1)
    torch.testing.assert_close(drafted[:, 0], reference.lm_head(output)[0, 1:], atol=2e-4, rtol=1e-5)


def test_stage_all_measures_the_start_and_the_tuned_head_beats_it_on_held_out_rows(folder_of, tmp_path):
    data = tiny.write_prompts(tmp_path / "data.jsonl", count=60)
    settings = [f"data.path={data}", "generate.max_new_tokens=12", "eval.max_new_tokens=12", "eval.timed=false"]
    settings += ["train.max_steps=40", "mtp.learning_rate=3e-3", "train.keep_checkpoints=1", "serve=vllm"]
    target = folder_of("qwen3_5")
    tiny.command(f"run_dir={tmp_path / 'run'}", f"target.model={target}", "methods=[mtp]", *settings)

    run = tmp_path / "run"
    start, *_, tuned = [result for result in runs.report(run)["results"] if result["name"] == "mtp"]
    assert (start["step"], tuned["step"]) == (0, 40)
    assert tuned["accepted_length_gain"] == pytest.approx(tuned["accepted_length"] - start["accepted_length"])
    assert tuned["accepted_length_gain"] > 0.05
    torch.testing.assert_close(head_of(run / "checkpoints/mtp/step-0"), head_of(target), rtol=0, atol=0)

    export = str(run / "export" / "mtp")
    _, _, served, _, speculative_config = runs.card_command(run / "export" / "mtp", "vLLM")
    assert served == export and json.loads(speculative_config) == {"method": "mtp", "num_speculative_tokens": 3}


def test_the_start_is_exported_if_tuning_makes_it_worse(folder_of, tmp_path):
    common = [f"data.path={tiny.write_prompts(tmp_path / 'data.jsonl', 40)}", "data.max_rows=40"]
    tune(tmp_path / "run", folder_of("qwen3_5"), *common, "name=good", "train.max_steps=30", "mtp.learning_rate=3e-3")
    start = f"train.warm_start={tmp_path}/run/checkpoints/good/step-30"
    tune(tmp_path / "run", folder_of("qwen3_5"), *common, start, "mtp.learning_rate=1")

    tiny.command(f"run_dir={tmp_path}/run", "stage=export", "name=mtp")
    assert StoredDrafter.open(tmp_path / "run/export/mtp").step == 0


@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe"])
def test_the_export_is_the_target_with_only_the_heads_shard_rewritten(folder_of, tmp_path, family):
    target = shutil.copytree(folder_of(family), tmp_path / "target")
    (target / "private_chats.json").write_text("[]")
    export = tune_and_export(tmp_path / "run", target)
    assert not (export / "private_chats.json").exists()
    (target / "private_chats.json").unlink()

    shards = sorted(path.name for path in target.glob("*.safetensors"))
    assert len(shards) > 2
    assert [name for name in shards if not (export / name).samefile(target / name)] == shards[-1:]

    before, after = (load_file(folder / shards[-1]) for folder in (target, export))
    assert {name: tensor.shape for name, tensor in after.items()} == {name: t.shape for name, t in before.items()}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in head_of(target) if ".experts." not in name and "e_score" not in name}

    expected = tiny.reference_answer(architectures.load_reference(target), [5, 6, 7], 10)
    shutil.rmtree(target)
    for drafter in ("mtp", export):
        decoder = SpeculativeDecoder.from_pretrained(export, drafter, draft_shape=2, device="cpu")
        assert decoder.generate([5, 6, 7], max_new_tokens=10).token_ids == expected
        assert decoder.kernel_path["drafters"].startswith("stored (an MTP head")


def test_an_export_to_another_file_system_says_that_it_has_links(folder_of, tmp_path, monkeypatch, caplog):
    def cross_device(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr("pathlib.Path.hardlink_to", cross_device)
    export = tune_and_export(tmp_path, folder_of("qwen3_next"))
    assert any(path.is_symlink() for path in export.iterdir()) and "cp -rL" in caplog.text


def test_a_fine_tuned_target_takes_the_head_of_its_base(folder_of, tmp_path, caplog):
    base = shutil.copytree(folder_of("qwen3_5"), tmp_path / "base")
    target = tmp_path / "target"
    architectures.load_reference(base).save_pretrained(target)
    tiny.make_ascii_tokenizer().save_pretrained(target)
    tiny.edit_json(target / "config.json", mtp_num_hidden_layers="drop")

    with pytest.raises(UserError, match=r"has no MTP head.*as mtp\.model"):
        tune(tmp_path / "refused", target)
    assert not (tmp_path / "refused").exists()
    tiny.command(f"run_dir={tmp_path}/plan", f"target.model={target}", "stage=plan", "plan.measure=false")
    assert "Skipping mtp:" in caplog.text

    export = tune_and_export(tmp_path / "run", target, f"mtp.model={base}")
    assert head_of(export).keys() == head_of(base).keys()
    assert json.loads((export / "config.json").read_text())["mtp_num_hidden_layers"] == 1
    torch.testing.assert_close(*(architectures.load_reference(folder).state_dict() for folder in (export, target)))

    start = f"train.warm_start={tmp_path}/run/checkpoints/mtp/step-4"
    tiny.command(f"run_dir={tmp_path}/plan", f"target.model={target}", "stage=plan", "plan.measure=false", start)
    with pytest.raises(UserError, match="is not a folder"):
        tiny.command(f"run_dir={tmp_path}/plan", f"target.model={target}", "stage=download", f"mtp.model={tmp_path}/no")

    # The base's weights count, and not its path.
    moved = base.rename(tmp_path / "moved")
    tune(tmp_path / "run", target, "train.learning_rate=1e-2", f"mtp.model={moved}")
    for shard in moved.glob("*.safetensors"):
        save_file({name: 2 * tensor for name, tensor in load_file(shard).items()}, shard, {"format": "pt"})
    with pytest.raises(UserError, match=r"mtp\.model: was weights"):
        tune(tmp_path / "run", target, "train.learning_rate=1e-2", f"mtp.model={moved}")


def test_stacked_experts_are_read_and_written_as_they_are(tmp_path):
    def stack(tensors):
        prefix = "mtp.layers.0.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{index}.{name}_proj.weight") for index in range(4)])
            for name in ("gate", "up", "down")
        )
        return tensors | {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}

    apart = architectures.make_model(tmp_path / "apart", "qwen3_next")
    stacked = shutil.copytree(apart, tmp_path / "stacked")
    rewrite_tensors(stacked, stack)

    heads = [
        head_of(tune_and_export(tmp_path / f"run-{folder.name}", folder, "mtp.train_experts=true"))
        for folder in (apart, stacked)
    ]
    torch.testing.assert_close(stack(heads[0]), heads[1], rtol=0, atol=0)
    assert not torch.equal(*(head["mtp.layers.0.mlp.experts.down_proj"] for head in (heads[1], head_of(stacked))))


def test_an_fp8_head_is_tuned_and_stays_fp8(tmp_path):
    def quantise(tensors):
        for name in [
            name for name in tensors if name.startswith("mtp.") and name.endswith(("proj.weight", "fc.weight"))
        ]:
            largest = torch.nn.functional.max_pool2d(tensors[name].abs()[None], 128, ceil_mode=True)[0]
            tensors[f"{name}_scale_inv"] = largest / 448
            tensors[name] = (tensors[name] / by_element(largest / 448, tensors[name])).to(torch.float8_e4m3fn)
        return tensors

    def by_element(scales, like):
        return torch.kron(scales, torch.ones(128, 128))[: like.shape[0], : like.shape[1]]

    folder = architectures.make_model(tmp_path / "target", "qwen3_next")
    rewrite_tensors(folder, quantise)
    target = tiny.load(folder)
    examples = tiny.answered(target, tiny.random_prompts(2))

    untrained, _ = tiny.make_trainer("mtp", target, examples)
    (tmp_path / "start").mkdir()
    untrained.method.save(untrained.module, tmp_path / "start")
    as_floats = [{name: t.float() for name, t in head_of(f, folder).items()} for f in (tmp_path / "start", folder)]
    torch.testing.assert_close(*as_floats, rtol=0, atol=0)

    trainer, checkpoint = tiny.train(tmp_path, "mtp", target, examples, steps=10)
    head = head_of(checkpoint)
    assert {name: t.dtype for name, t in head.items()} == {name: t.dtype for name, t in head_of(folder).items()}
    restored = head["mtp.fc.weight"].float() * by_element(head["mtp.fc.weight_scale_inv"], head["mtp.fc.weight"])
    torch.testing.assert_close(restored, trainer.module.fc.weight, rtol=1 / 16, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"].to(torch.int32)}, "is quantised"),
        (lambda tensors: tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"][:8]}, "does not fit the target"),
        (lambda tensors: {name: t for name, t in tensors.items() if name != "mtp.norm.weight"}, "lacks tensors"),
    ],
)
def test_a_head_that_cannot_be_tuned_is_refused_before_any_work(tmp_path, change, message):
    folder = architectures.make_model(tmp_path / "target", "qwen3_5_text")
    rewrite_tensors(folder, change)
    tiny.command(
        f"run_dir={tmp_path}/plan", f"target.model={folder}", "stage=plan", "plan.measure=false"
    )  # the other methods still apply
    with pytest.raises(UserError, match=message):
        tune(tmp_path / "run", folder)
    assert not (tmp_path / "run").exists()


def test_another_family_is_refused(zoo, tmp_path):
    with pytest.raises(UserError, match="the target is a llama model"):
        tune(tmp_path, zoo.folder("llama"))
    with pytest.raises(UserError, match="the target is a llama model"):
        SpeculativeDecoder.from_pretrained(zoo.folder("llama"), "mtp", device="cpu")


@pytest.mark.parametrize("last_step", [0, 2])
def test_a_stopped_run_resumes_to_the_same_weights(folder_of, tmp_path, monkeypatch, last_step):
    target = folder_of("glm4_moe")
    tune(tmp_path / "whole", target)

    record_step = Trainer._record_step

    def fails_after_the_last(trainer, step, is_skipped):
        assert step <= last_step
        record_step(trainer, step, is_skipped)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Trainer, "_record_step", fails_after_the_last)
        tune(tmp_path / "stopped", target)
    tune(tmp_path / "stopped", target)
    torch.testing.assert_close(runs.weights(tmp_path / "stopped"), runs.weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("setting", ["train.packing=true", "train.gradient_checkpointing=true", "train.precision=bf16"])
def test_training_options_keep_the_loss(folder_of, tmp_path, setting):
    tune(tmp_path, folder_of("qwen3_5_moe"), "corpus.feature_cache_gb=0")
    tune(tmp_path, folder_of("qwen3_5_moe"), "name=other", setting)
    losses = [runs.manifest(tmp_path, name)["validation"]["loss"] for name in ("mtp", "other")]
    assert losses[0] == pytest.approx(losses[1], rel=0.02 if "bf16" in setting else 1e-4)


def test_replayed_graphs_take_the_same_rounds(folder_of, tmp_path, recorded):
    eager = tiny.load(folder_of("qwen3_5"))
    requests = refilling_requests(SamplingParams(), count=5)
    examples = tiny.answered(eager, [request.prompt for request in requests], length=8)
    stored = StoredDrafter.open(tiny.train(tmp_path, "mtp", eager, examples, steps=15)[1])

    outputs = []
    for target in (eager, load_compiled(folder_of("qwen3_5"))):
        decoder = Decoder(target, stored.load(target), DraftShape.chain(3))
        outputs.append([(output.token_ids, output.rounds) for output in decoder.decode_all(requests, batch_size=4)])
    assert outputs[0] == outputs[1]
    assert decoder.kernel_path["graphs"] == "on"
    assert any(round_.accepted for _, rounds in outputs[0] for round_ in rounds)
