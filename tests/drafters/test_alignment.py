"""Checks that training and drafting compute the same logits, for every method."""

from dataclasses import replace

import pytest
import tiny
import torch

from specalign import UserError
from specalign.data.batches import make_batch
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.scoring import LossContext
from specalign.drafters.formats.manifest import write_manifest
from specalign.drafters.methods.medusa.proposer import best_tree
from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.metrics import Acceptance
from specalign.kernels.loss import Loss
from specalign.target.hidden_states import FINAL_LAYER_ID

DEPTH = 4


@torch.no_grad()
def training_logits(trainer, examples):
    """Returns the logits [depths, labels, draft vocabulary] that the method's loss scores, and their token ids."""
    recorded = []

    class Recorder(LossContext):
        def score(self, batch, states, weights, head, **options):
            logits = [head.apply(at_depth, depth, head.tensors) for depth, at_depth in enumerate(states)]
            recorded.append((torch.stack(logits), head.token_ids))
            return super().score(batch, states, weights, head, **options)

    batch = make_batch(examples, trainer.module.aux_layer_ids, trainer.source)
    context = Recorder(trainer.target, trainer.source, Loss(kl=1), chunk_size=64, min_depth=DEPTH)
    trainer.method.loss(trainer.module.eval(), batch, context)

    logits, token_ids = recorded[0]
    return logits.expand(DEPTH, -1, -1), token_ids


@pytest.mark.sample(21)
@torch.no_grad()
@pytest.mark.parametrize("exported", [False, True], ids=["checkpoint", "export"])
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "adapter"])
def test_training_logits_equal_drafting_logits_at_every_depth(zoo, tmp_path, family, drafter, exported):
    with torch.enable_grad():
        trainer, folder = zoo.trained(family, drafter)
    target = zoo.target(family)
    example = zoo.rows(family)[0]
    if exported:
        trainer.method.export(folder, tmp_path, target.source)
        write_manifest(tmp_path, StoredDrafter.open(folder).manifest)
    proposer = StoredDrafter.open(tmp_path if exported else folder).load(target)
    trained, token_ids = training_logits(trainer, [example])

    ids = example.input_ids
    prompt_length = len(example.prompt_ids)
    final_states = target(torch.tensor([ids]), aux_layer_ids=[FINAL_LAYER_ID]).hidden_states[FINAL_LAYER_ID]
    shape = DraftShape.chain(DEPTH)
    forced = tiny.Forced()
    known = tiny.along(proposer, target, ids, prompt_length, shape, forced)

    # Strides of 1 to 5 stand for rounds that accepted from none to all of the draft.
    for offset in (0, 1, 3, 8, 11, 15, 16):
        anchor = prompt_length + offset
        tiny.move_anchor(known, ids, anchor)
        forced.seen = []
        forced.truth = iter(ids[anchor + 1 :])

        draft = known.draft(known.sequences, shape)
        expected = torch.stack([trained[depth, offset + 1 + depth] for depth in range(DEPTH)])
        if forced.seen:
            drafted = torch.stack(forced.seen)[:, slice(None) if token_ids is None else token_ids]
        else:
            # Medusa takes its heads' top candidates, and never samples.
            drafted = proposer.module.logits(final_states[:, anchor - 1], DEPTH)[0]
            best = expected.argmax(-1)
            assert torch.equal(draft.tokens[0, 1:], best if token_ids is None else token_ids[best])
        torch.testing.assert_close(drafted, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_later_tokens_and_padding_change_nothing(zoo, drafter):
    trainer, _ = zoo.trained("llama", drafter)
    short, long = sorted(zoo.rows("llama"), key=lambda example: len(example.input_ids))[::3]
    alone, _ = training_logits(trainer, [short])
    altered = replace(short, input_ids=short.input_ids[:-10] + [7] * 10)
    batched, _ = training_logits(trainer, [altered, long])
    # Label 14 is the first altered token: its own prediction must not have seen it, and the next one must.
    torch.testing.assert_close(batched[:, DEPTH:15], alone[:, DEPTH:15], atol=1e-4, rtol=1e-5)
    assert not torch.allclose(batched[0, 16], alone[0, 16], atol=1e-2)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_validation_acceptance_is_the_decoders(zoo, drafter):
    trainer, folder = zoo.trained("llama", drafter)
    examples = zoo.rows("llama") + tiny.answered(zoo.target("llama"), tiny.random_prompts(2, seed=4))
    decoder = Decoder(zoo.target("llama"), StoredDrafter.open(folder).load(zoo.target("llama")), DraftShape.chain(3))
    outputs = [decoder.decode(example.prompt_ids, 24, SamplingParams()) for example in examples]
    live = Acceptance.of([round_ for output in outputs for round_ in output.rounds])
    replayed = trainer.validate(examples, 3)
    assert (replayed.accepted_length, replayed.acceptance_by_position) == (live.accepted_length, live.by_position)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_an_overfitted_answer_is_drafted_almost_whole(zoo, tmp_path, drafter):
    target = zoo.target("qwen2")
    examples = zoo.rows("qwen2")[:1]
    _, folder = tiny.train(tmp_path, drafter, target, examples, zoo.draft("qwen2"), steps=120)
    decoder = Decoder(target, StoredDrafter.open(folder).load(target), DraftShape.chain(3))
    assert Acceptance.of(decoder.decode(examples[0].prompt_ids, 24, SamplingParams()).rounds).acceptance_rate > 0.8


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_hidden_states_and_teacher_logits_match_transformers(zoo, family):
    target = zoo.target(family)
    ids = torch.tensor(tiny.random_prompts(1))
    with torch.no_grad():
        expected = zoo.reference(family)(input_ids=ids, output_hidden_states=True)
    hidden_states = target(ids, aux_layer_ids=[1, 3, FINAL_LAYER_ID]).hidden_states
    subset = torch.tensor([3, 50, 51])
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close([hidden_states[1], hidden_states[3]], list(expected.hidden_states[1:4:2]), **close)
    torch.testing.assert_close(target.head.logits(hidden_states[FINAL_LAYER_ID]), expected.logits, **close)
    torch.testing.assert_close(
        target.head.logits_for(subset)(hidden_states[FINAL_LAYER_ID]), expected.logits[..., subset], **close
    )


def test_logits_that_cannot_be_rebuilt_are_refused(zoo):
    target = tiny.load(zoo.folder("llama"))
    target.model.register_forward_hook(lambda _, args, output: replace(output, logits=output.logits * 3))
    with pytest.raises(UserError, match="cannot rebuild"):
        target.head.logits(torch.zeros(1, 64))


@torch.no_grad()
@pytest.mark.parametrize("drafter", ["eagle3", "eagle1", "dspark", "dflash"])
def test_the_dynamic_tree_holds_the_likeliest_paths(zoo, drafter):
    """Compares the tree with a best-first search that scores every path with a fresh chain."""
    with torch.enable_grad():
        _, folder = zoo.trained("llama", drafter)
    target = zoo.target("llama")
    proposer = StoredDrafter.open(folder).load(target)
    ids = zoo.rows("llama")[1].input_ids[:-12]
    forced = tiny.Forced()

    def propose(shape, path=()):
        forced.seen = []
        forced.truth = iter([*path, 0])
        known = tiny.along(proposer, target, ids, len(ids) - 1, shape, forced)
        return known.draft(known.sequences, shape)

    frontier = {(): 0.0}
    expected = set()
    while len(expected) < 10:
        path = max(frontier, key=frontier.get)
        score = frontier.pop(path)
        expected.add(path)
        if len(path) < 3:
            propose(DraftShape.chain(len(path) + 1), path)
            for token, log_probability in enumerate(forced.seen[-1].log_softmax(-1).tolist()):
                frontier[(*path, token)] = score + log_probability

    tree = propose(DraftShape(3, 9))
    assert {tuple(tree.tokens[0, ancestors][1:].tolist()) for ancestors in tree.tree_mask[0]} == expected
    assert tree.tree_mask.sum(-1).max() > 2


def test_medusas_tree_follows_the_measured_accuracies(zoo):
    assert best_tree([[0.6, 0.2, 0.01], [0.5, 0.1]], 4) == [(0,), (0, 0), (1,), (1, 0)]
    assert best_tree([[0.3, 0.25, 0.2], [0.1, 0.1]], 4) == [(0,), (1,), (2,), (0, 0)]
    trainer, _ = tiny.make_trainer("medusa", zoo.target("llama"), zoo.rows("llama"))
    trainer.module.calibrate(torch.tensor([[0, 0, 1, 99] * 100, [2, 99, 99, 99] * 100]))
    measured = torch.tensor(trainer.module.config["head_accuracies"])[:, :3]
    torch.testing.assert_close(measured, torch.tensor([[0.5, 0.25, 0], [0, 0, 0.25]]), atol=0.005, rtol=0)
