"""Replay gives the same acceptance as the live decoder."""

import json
from dataclasses import replace

import pytest
import tiny

from specalign import UserError
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.distributed.process_group import SINGLE_PROCESS
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.comparison import compare
from specalign.evaluation.replay import Recording
from specalign.evaluation.workload import Candidate, Workload

CHAIN = DraftShape.chain(3)
TREE = DraftShape(depth=3, num_nodes=8)


def assert_same_rounds(target, proposer, shape, prompts, sampling, stops):
    recording = Recording(target, prompts, 22, sampling, stops, 3, SINGLE_PROCESS)
    recording.include(proposer.aux_layer_ids)
    live = [Decoder(target, proposer, shape).decode(prompt, 22, sampling, stops) for prompt in prompts]
    untimed = {"prefill_seconds": 0, "decode_seconds": 0, "round_seconds": ()}
    for replayed, decoded in zip(recording.replay(proposer, shape), live, strict=True):
        close = [pytest.approx(confidences, abs=1e-4) for confidences in decoded.confidences]
        assert replayed == replace(decoded, **untimed, confidences=close)
    return [round_ for decoded in live for round_ in decoded.rounds]


@pytest.mark.sample(8)
@pytest.mark.parametrize("drafter", [*tiny.DRAFTERS, "lookup"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_round_is_the_live_decoders(zoo, family, drafter):
    target = zoo.target(family)
    examples = zoo.rows(family)
    proposer = LookupProposer()
    if drafter != "lookup":
        proposer = StoredDrafter.open(zoo.trained(family, drafter)[1]).load(target)
    prompts = [*(example.prompt_ids for example in examples), [9]]
    stops = {example.input_ids[-9] for example in examples[:3]}

    for shape in (CHAIN, TREE) if proposer.drafts_trees else (CHAIN,):
        rounds = assert_same_rounds(target, proposer, shape, prompts, SamplingParams(), stops)
        assert drafter == "lookup" or len({round_.accepted for round_ in rounds}) > 1
    assert_same_rounds(target, proposer, CHAIN, prompts[:1], SamplingParams(repetition_penalty=1.3), ())


def test_a_draft_with_a_short_context_and_a_stop_inside_its_block(zoo, tmp_path):
    target = zoo.target("llama")
    twin = StoredDrafter.open(tiny.make_model(tmp_path, max_position_embeddings=16)).load(target)
    prompts = [list(range(50, 50 + length)) for length in (3, 9, 15, 16, 20)]
    stop = Decoder(target).decode(prompts[0], 7, SamplingParams()).token_ids[-1]
    rounds = assert_same_rounds(target, twin, CHAIN, prompts, SamplingParams(), {stop})
    assert any(r.accepted == r.emitted for r in rounds) and {r.offered for r in rounds} >= {0, 2, 3}


def test_more_checkpoints_cost_no_more_target_passes(zoo):
    target = zoo.target("llama")
    stored = StoredDrafter.open(zoo.trained("llama", "eagle3")[1])
    workload = Workload("d", tiny.random_prompts(3), 12, SamplingParams(), stop_ids=(), seed=0)
    passes = []
    for count in (1, 5):
        passes.append(0)
        candidates = [
            Candidate("eagle", "eagle", step, stored.load, [CHAIN], is_replayed=True) for step in range(count)
        ]
        with target.head.embedding.register_forward_pre_hook(lambda *_: passes.append(passes.pop() + 1)):
            assert len(compare(target, candidates, workload, 2)) == 1 + count
    assert passes[0] == passes[1] > 0


def test_a_report_marks_what_it_did_not_time(zoo, tmp_path, capsys):
    def results(*settings):
        tiny.command(f"run_dir={tmp_path}/run", *settings)
        return json.loads((tmp_path / "run" / "report.json").read_text())["results"]

    def acceptance(results):
        return [(r["name"], r["step"], r["draft_shape"], r["accepted_length"], r["acceptance_rate"]) for r in results]

    small = ["generate.max_new_tokens=12", "eval.max_new_tokens=12", "train.max_steps=9", "train.save_every=3"]
    data = tiny.write_prompts(tmp_path / "data.jsonl")
    live = results(f"target.model={zoo.folder('llama')}", f"data.path={data}", "methods=[medusa]", *small)
    assert not any(r["replayed"] or r["estimated_speedup"] for r in live) and "~" not in capsys.readouterr().out

    mixed = results("stage=evaluate", "eval.max_new_tokens=12", "eval.replay=true")
    replayed = [result for result in mixed if result["name"] == "medusa" and result["replayed"]]
    timed = [result for result in mixed if result["name"] == "medusa" and not result["replayed"]]
    assert acceptance(mixed) == acceptance(live) and len(replayed) == 2 and "~ marks an est" in capsys.readouterr().out
    for result in replayed:
        assert result["speedup"] is result["tokens_per_second"] is result["matches_plain"] is result["verdict"] is None
        ratio = result["accepted_length"] / timed[0]["accepted_length"]
        assert result["estimated_speedup"] == pytest.approx(timed[0]["speedup"] * ratio)

    untimed = results("stage=evaluate", "eval.max_new_tokens=12", "eval.replay=true", "eval.timed=false")
    assert acceptance(untimed) == acceptance(live) and "equals plain" not in capsys.readouterr().out
    assert all(r["replayed"] and r["speedup"] is r["estimated_speedup"] is None for r in untimed)
    with pytest.raises(UserError, match="temperature=0"):
        results("stage=evaluate", "eval.replay=true", "eval.temperature=1")


def test_a_tree_replayed_along_sampled_answers_is_accepted_as_often_as_live(zoo):
    target = zoo.target("llama")
    prompts = [example.prompt_ids for example in zoo.rows("llama")] * 40
    proposer = StoredDrafter.open(zoo.trained("llama", "eagle3")[1]).load(target)

    def replayed(sampling):
        recording = Recording(target, prompts, 6, sampling, (), 32, SINGLE_PROCESS)
        recording.include(proposer.aux_layer_ids)
        return recording.replay(proposer, TREE)

    decoder = Decoder(target, proposer, TREE)
    live = [decoder.decode(prompt, 6, SamplingParams(1.0), seed=1000 + seed) for seed, prompt in enumerate(prompts)]

    def num_rounds(outputs):
        return sum(len(output.rounds) for output in outputs)

    assert num_rounds(replayed(SamplingParams(1.0))) == pytest.approx(num_rounds(live), rel=0.08)
    assert num_rounds(replayed(SamplingParams())) < 0.8 * num_rounds(live)
