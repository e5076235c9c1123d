"""Muon's update, and when it is chosen. tests/distributed and tests/stages cover ranks and resuming."""

import pytest
import runs
import tiny
import torch

from specalign import UserError
from specalign.distributed.process_group import SINGLE_PROCESS
from specalign.training.loop import TrainingProgress
from specalign.training.muon import MuonOptimiser, assign_owners, orthogonalise_blocks
from specalign.training.optimiser import Optimiser
from specalign.training.settings import TrainSettings


def make_trainer(zoo, drafter="eagle3", **settings):
    return tiny.make_trainer(drafter, zoo.target("llama"), zoo.rows("llama"), max_steps=3, **settings)


@pytest.mark.parametrize(("shape", "block_size"), [((24, 40), None), ((40, 12), None), ((24, 40), 8), ((21, 40), 8)])
def test_each_block_keeps_its_singular_vectors_and_gets_singular_values_near_one(shape, block_size):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.logspace(-7, -6, shape[1])
    result = orthogonalise_blocks(matrix, block_size, torch.float32)

    size = block_size or shape[0]
    for block, orthogonalised in zip(matrix.split(size), result.split(size), strict=True):
        left, _, right = torch.linalg.svd(block, full_matrices=False)
        singular_values = left.T @ orthogonalised @ right.T
        torch.testing.assert_close(singular_values, singular_values.diagonal().diag(), atol=1e-3, rtol=0)
        assert ((singular_values.diagonal() - 1).abs() < 0.35).all()


def test_whole_matrices_move_as_under_pytorchs_muon():
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.zeros(16, 48))
    theirs = torch.nn.Parameter(torch.zeros(16, 48))
    values = tiny.defaults("train/default.yaml") | {"muon_block_size": None, "max_grad_norm": 1e9}
    settings = TrainSettings(**values)
    adamw = Optimiser({"unused": torch.nn.Parameter(torch.ones(1))}, settings)
    muon = MuonOptimiser({"matrix": ours}, adamw, settings, SINGLE_PROCESS, torch.float32)
    reference = torch.optim.Muon(
        [theirs], lr=0.04, weight_decay=0, momentum=settings.muon_momentum, adjust_lr_fn="match_rms_adamw"
    )

    for gradient in torch.randn(5, 16, 48):
        ours.grad = gradient.clone()
        theirs.grad = gradient.clone()
        muon.step(learning_rate=0.04 / settings.muon_rate_factor, loss_is_finite=True)
        reference.step()
    # PyTorch's computes in bf16, and takes the singular values to be exactly 1 when it scales the update.
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0) > 0.995
    assert 1 < ours.norm() / theirs.norm() < 1.2


def test_a_zero_gradient_moves_nothing():
    assert not orthogonalise_blocks(torch.zeros(5, 9), 4, torch.float32).any()


@pytest.mark.parametrize(("num_steps", "expected"), [(10, 0.96), (1000, 0.998)])
def test_the_decay_of_a_step_falls_with_the_length_of_the_training(zoo, num_steps, expected):
    trainer, schedule = tiny.make_trainer(
        "eagle3", zoo.target("llama"), zoo.rows("llama"), max_steps=num_steps, muon_total_decay=2
    )
    before = trainer.module.fc.weight.clone()
    trainer.optimiser.follow(schedule)
    trainer.optimiser.step(schedule.peak_learning_rate, loss_is_finite=True)
    torch.testing.assert_close(trainer.module.fc.weight, expected * before)


def test_ranks_own_similar_shares():
    matrices = {str(index): torch.empty(size, 4) for index, size in enumerate([1, 3, 2, 2, 1, 1, 2])}
    owners = assign_owners(matrices, num_ranks=3)
    assert [sum(len(matrices[name]) for name in owners if owners[name] == rank) for rank in range(3)] == [4, 4, 4]


@pytest.mark.parametrize("drafter", ["eagle3", "eagle1", "dspark", "dflash2"])
def test_no_table_of_tokens_is_orthogonalised(zoo, drafter):
    options = {"train_head": True} if drafter == "eagle3" else {}
    trainer, _ = make_trainer(zoo, drafter, method_options=options)
    keys = [key.split("/") for key in trainer.state()]
    in_muon = {name for kind, name in keys if kind == "momentum"}
    in_adamw = {name for kind, name in keys if kind == "exp_avg"}

    assert in_muon | in_adamw == trainer.parameters.keys() and not in_muon & in_adamw
    assert {name.split(".")[-2] for name in in_muon} == {
        "fc",
        *(f"{part}_proj" for part in [*"qkvo", "gate", "up", "down"]),
    }


def test_the_choice_says_why_it_is_not_muon(zoo):
    def choice(drafter, **options):
        return str(make_trainer(zoo, drafter, **options)[0].optimiser_choice)

    start = zoo.trained("llama", "eagle3")[1]
    assert choice("eagle3") == choice("eagle3", start=start, optimizer="muon") == "muon"
    assert choice("eagle3", optimizer="adamw") == "adamw (as requested)"
    assert choice("eagle3", start=start).startswith("adamw (a warm start")
    assert "train.weight_decay" in choice("eagle3", weight_decay=0.1)
    assert "train.offload_optimizer" in choice("eagle3", strategy="zero2", offload_optimizer=True)
    assert choice("medusa", optimizer="muon") == "adamw (medusa has no Muon)"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_training_resumes_exactly_with_the_optimiser_that_began_it(zoo, optimizer):
    rows = zoo.rows("llama")
    first, schedule = make_trainer(zoo, optimizer=optimizer)
    steps = first.steps(rows, schedule)
    next(steps)
    resumed, _ = make_trainer(zoo)
    resumed.restore(first.state(), TrainingProgress(step=1))

    list(steps)
    list(resumed.steps(rows, schedule))
    assert resumed.optimiser_choice.name == optimizer
    torch.testing.assert_close(resumed.parameters, first.parameters, atol=0, rtol=0)


def test_a_drafter_is_reused_unless_its_own_optimiser_changes(zoo, tmp_path):
    data = tiny.write_prompts(tmp_path / "data.jsonl", 8)
    common = [f"run_dir={tmp_path}", f"target.model={zoo.folder('llama')}", f"data.path={data}", "stage=eagle"]
    common += ["generate.max_new_tokens=4", "train.max_steps=1"]
    tiny.command(*common, "name=with-adamw", "train.optimizer=adamw")
    tiny.command(*common, "name=with-muon")
    # The recipe of an AdamW training is that of a release with no other optimiser.
    assert not [key for key in runs.manifest(tmp_path, "with-adamw")["recipe"] if "muon" in key or "optimizer" in key]

    tiny.command(*common, "name=with-adamw", "train.muon_momentum=0.5")
    tiny.command(*common, "name=with-muon", "train.optimizer=muon")
    for name, change in [("adamw", "optimizer=muon"), ("muon", "optimizer=adamw"), ("muon", "muon_momentum=0.5")]:
        with pytest.raises(UserError, match=change.split("=")[0]):
            tiny.command(*common, f"name=with-{name}", f"train.{change}")
