"""Training computes what drafting computes."""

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
def training_logits(trainer, rows):
    """[depths, labels, draft vocabulary], as the objective hands them to the loss, and their token ids."""
    seen = []

    class Recorder(LossContext):
        def score(self, batch, states, weights, head, **options):
            logits = [head.apply(rows, depth, head.tensors) for depth, rows in enumerate(states)]
            seen.extend([torch.stack(logits), head.token_ids])
            return super().score(batch, states, weights, head, **options)

    batch = make_batch(rows, trainer.module.aux_layer_ids, trainer.source)
    trainer.method.loss(trainer.module.eval(), batch, Recorder(trainer.target, trainer.source, Loss(kl=1), 64, DEPTH))
    return seen[0].expand(DEPTH, -1, -1), seen[1]


@torch.no_grad()
@pytest.mark.parametrize("exported", [False, True], ids=["checkpoint", "export"])
@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "adapter"])
def test_training_logits_equal_drafting_logits_at_every_depth(zoo, tmp_path, family, drafter, exported):
    with torch.enable_grad():
        trainer, folder = zoo.trained(family, drafter)
    target, row = zoo.target(family), zoo.rows(family)[0]
    if exported:
        trainer.method.export(folder, tmp_path, target.source)
        write_manifest(tmp_path, StoredDrafter.open(folder).manifest)
    proposer = StoredDrafter.open(tmp_path if exported else folder).load(target)
    trained, token_ids = training_logits(trainer, [row])

    ids, start = row.input_ids, len(row.prompt_ids)
    hidden_states = {
        layer_id: states[0]
        for layer_id, states in target(torch.tensor([ids]), aux_layer_ids=proposer.aux_layer_ids).hidden_states.items()
    }
    sampler, read = tiny.Forced(SamplingParams(), target.device), start - 1
    proposer.start(ids[:start], {layer_id: states[:read] for layer_id, states in hidden_states.items()}, sampler)
    # Strides of 1 to 5 stand for rounds that accepted from none to all of the draft.
    for anchor in (start + offset for offset in (0, 1, 3, 8, 11, 15, 16)):
        sampler.seen, sampler.truth = [], iter(ids[anchor + 1 :])
        fresh, read = {layer_id: states[read:anchor] for layer_id, states in hidden_states.items()}, anchor
        draft = proposer.propose(ids[: anchor + 1], fresh, DraftShape.chain(DEPTH))
        expected = torch.stack([trained[depth, anchor - start + 1 + depth] for depth in range(DEPTH)])
        if sampler.seen:
            drafted = torch.stack(sampler.seen)[:, slice(None) if token_ids is None else token_ids]
        else:
            drafted, best = proposer.module.logits(fresh[FINAL_LAYER_ID][-1:], DEPTH), expected.argmax(-1)
            assert torch.equal(draft.tokens[1:], best if token_ids is None else token_ids[best])
        torch.testing.assert_close(drafted, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_later_tokens_and_padding_change_nothing(zoo, drafter):
    trainer, _ = zoo.trained("llama", drafter)
    short, long = sorted(zoo.rows("llama"), key=lambda row: len(row.input_ids))[::3]
    alone, _ = training_logits(trainer, [short])
    altered = replace(short, input_ids=short.input_ids[:-10] + [7] * 10)
    beside, _ = training_logits(trainer, [altered, long])
    # Label 14 is the first altered token: its own guess must not have seen it, and the next one must.
    torch.testing.assert_close(beside[:, DEPTH:15], alone[:, DEPTH:15], atol=1e-4, rtol=1e-5)
    assert not torch.allclose(beside[0, 16], alone[0, 16], atol=1e-2)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_validation_acceptance_is_the_decoders(zoo, drafter):
    trainer, folder = zoo.trained("llama", drafter)
    rows = zoo.rows("llama") + tiny.answered(zoo.target("llama"), tiny.random_prompts(2, seed=4))
    decoder = Decoder(zoo.target("llama"), StoredDrafter.open(folder).load(zoo.target("llama")), DraftShape.chain(3))
    live = Acceptance.of(
        [round_ for row in rows for round_ in decoder.decode(row.prompt_ids, 24, SamplingParams()).rounds]
    )
    replayed = trainer.validate(rows, 3)
    assert (replayed.accepted_length, replayed.acceptance_by_position) == (live.accepted_length, live.by_position)


@pytest.mark.parametrize("drafter", tiny.DRAFTERS)
def test_an_overfitted_answer_is_drafted_almost_whole(zoo, tmp_path, drafter):
    target, rows = zoo.target("qwen2"), zoo.rows("qwen2")[:1]
    _, folder = tiny.train(tmp_path, drafter, target, rows, zoo.draft("qwen2"), steps=120)
    decoder = Decoder(target, StoredDrafter.open(folder).load(target), DraftShape.chain(3))
    assert Acceptance.of(decoder.decode(rows[0].prompt_ids, 24, SamplingParams()).rounds).acceptance_rate > 0.8


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "adapter"])
def test_features_and_teacher_logits_are_the_targets_own(zoo, family):
    target, ids = zoo.target(family), torch.tensor(tiny.random_prompts(1))
    with torch.no_grad():
        expected = zoo.reference(family)(input_ids=ids, output_hidden_states=True)
    hidden_states, subset = target(ids, aux_layer_ids=[1, 3, FINAL_LAYER_ID]).hidden_states, torch.tensor([3, 50, 51])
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
    """Against a best-first search that scores every path with a fresh chain."""
    with torch.enable_grad():
        _, folder = zoo.trained("llama", drafter)
    target, proposer = zoo.target("llama"), StoredDrafter.open(folder).load(zoo.target("llama"))
    sequence = zoo.rows("llama")[1].input_ids[:-12]
    hidden_states = target(torch.tensor([sequence[:-1]]), aux_layer_ids=proposer.aux_layer_ids).hidden_states
    sampler = tiny.Forced(SamplingParams(), target.device)

    def propose(shape, path=()):
        sampler.seen, sampler.truth = [], iter([*path, 0])
        proposer.start(sequence[:-1], {layer_id: states[0, :-1] for layer_id, states in hidden_states.items()}, sampler)
        return proposer.propose(
            sequence, {layer_id: states[0, -1:] for layer_id, states in hidden_states.items()}, shape
        )

    frontier, expected = {(): 0.0}, set()
    while len(expected) < 10:
        path = max(frontier, key=frontier.get)
        score = frontier.pop(path)
        expected.add(path)
        if len(path) < 3:
            propose(DraftShape.chain(len(path) + 1), path)
            frontier |= {(*path, t): score + value for t, value in enumerate(sampler.seen[-1].log_softmax(-1).tolist())}
    tree = propose(DraftShape(3, 9))
    assert {tuple(tree.tokens[seen][1:].tolist()) for seen in tree.tree_mask} == expected
    assert tree.tree_mask.sum(-1).max() > 2


def test_medusas_tree_follows_the_measured_accuracies(zoo):
    assert best_tree([[0.6, 0.2, 0.01], [0.5, 0.1]], 4) == [(0,), (0, 0), (1,), (1, 0)]
    assert best_tree([[0.3, 0.25, 0.2], [0.1, 0.1]], 4) == [(0,), (1,), (2,), (0, 0)]
    trainer, _ = tiny.make_trainer("medusa", zoo.target("llama"), zoo.rows("llama"))
    trainer.module.calibrate(torch.tensor([[0, 0, 1, 99] * 100, [2, 99, 99, 99] * 100]))
    measured = torch.tensor(trainer.module.config["head_accuracies"])[:, :3]
    torch.testing.assert_close(measured, torch.tensor([[0.5, 0.25, 0], [0, 0, 0.25]]), atol=0.005, rtol=0)
