"""Tests the tree that the adaptive policy builds on the host, against its tensor version and by its choices."""

import random

import pytest
import torch

from specalign.decoding.draft import ancestor_mask
from specalign.decoding.draft_tree import Node, NodeSource, draft_from_trees
from specalign.decoding.policies.acceptance_stats import AcceptanceStats, CalibrationKey
from specalign.decoding.policies.candidates import merge_with_lookup, path_probabilities
from specalign.decoding.policies.cost_model import DraftCost
from specalign.decoding.policies.host_tree import HostTreeBuilder
from specalign.decoding.policies.round_costs import RoundCosts
from specalign.decoding.shapes import DraftShape

CPU = torch.device("cpu")
KEY = CalibrationKey(0, is_greedy=True, merges_lookup=True)
THREE_FREE_NODES = [1.0] * 4 + [1.0 + count for count in range(1, 40)]
ALL_NODES_FREE = [1.0] * 44


def grow(
    probabilities_after,
    start=None,
    seconds=THREE_FREE_NODES,
    level_seconds=0.01,
    limit=(6, 32),
    target_ids=None,
    overrules_lookup=False,
):
    """Drafts with a drafter that maps a path of tokens to its probabilities. Returns the builder, and the paths run."""
    acceptance = AcceptanceStats()
    start = start or [Node(0)]
    acceptance.set_path_probabilities(start, KEY)
    cost = DraftCost(level_seconds, level_seconds, 0, extra_row_share=0.2)
    builder = HostTreeBuilder(
        start, DraftShape(*limit), RoundCosts(seconds, 1.0), cost, acceptance, KEY, overrules_lookup
    )

    paths = [()]
    all_paths = [()]
    while expanded := builder.add_level(torch.tensor([probabilities_after(path) for path in paths]).log(), target_ids):
        tokens, parents = (values[0].tolist() for values in expanded)
        paths = [(*paths[parent], token) for token, parent in zip(tokens, parents, strict=True)]
        all_paths += paths
    return builder, all_paths


def paths_of(draft):
    paths = [()]
    for token, parent in zip(draft.tokens[0, 1:].tolist(), draft.parents[0, 1:].tolist(), strict=True):
        paths.append((*paths[parent], token) if parent >= 0 else None)
    return paths[1:]


def test_a_confident_drafter_gets_a_chain_and_a_doubtful_one_a_single_level():
    confident, _ = grow(lambda path: [0.01, 0.98, 0.01])
    doubtful, paths_run = grow(lambda path: [0.22, 0.21, 0.2, 0.19, 0.18])

    assert paths_of(confident.draft()) == [(1,), (1, 1), (1, 1, 1)] and confident.draft().tree_mask is None
    assert paths_of(doubtful.draft()) == [(0,), (1,), (2,)] and paths_run == [()]
    assert confident.expansion_seconds == pytest.approx(0.02) and doubtful.expansion_seconds == 0


def test_a_slow_drafter_stops_sooner_and_the_limits_hold():
    def depth(**options):
        return max(map(len, paths_of(grow(lambda path: [0.9, 0.1], seconds=ALL_NODES_FREE, **options)[0].draft())))

    assert depth() == 6
    assert 1 < depth(level_seconds=0.6) < 6
    assert depth(limit=(6, 2)) == 2


def test_the_likeliest_path_comes_first_in_the_targets_ids():
    builder, _ = grow(
        lambda path: [0.4, 0.55, 0.05] if not path else [0.01, 0.01, 0.98], target_ids=torch.tensor([7, 8, 9])
    )
    assert paths_of(builder.draft())[:3] == [(8,), (8, 9), (8, 9, 9)]

    builder, _ = grow(lambda path: [0.4, 0.6] if not path else [0.5, 0.5])
    assert paths_of(builder.draft()) == [(1,), (1, 0), (0,)]


@pytest.mark.parametrize(("overrules_lookup", "first_token"), [(False, 2), (True, 1)])
def test_a_drafter_that_copies_overrules_lookup_only_where_it_has_run(overrules_lookup, first_token):
    def first_paths(lookup_token):
        lookup = [Node(0), Node(lookup_token, 0, 0.9, NodeSource.LOOKUP), Node(0, 1, 0.9, NodeSource.LOOKUP)]
        builder, _ = grow(lambda path: [0.3, 0.69, 0.01], lookup, limit=(1, 3), overrules_lookup=overrules_lookup)
        return paths_of(builder.draft())

    assert first_paths(lookup_token=2)[0] == (first_token,)
    assert ((2,) in first_paths(lookup_token=2)) != overrules_lookup
    assert first_paths(lookup_token=1)[:2] == [(1,), (1, 0)]


def test_only_the_leading_entries_of_the_accepted_path_are_kept():
    def probabilities_after(path):
        return [0.5, 0.48, 0.02] if len(path) == 1 else [0.98, 0.01, 0.01]

    builder, paths_run = grow(probabilities_after, seconds=ALL_NODES_FREE, limit=(4, 8), level_seconds=0.1)

    assert paths_run[1:] == [(0,), (0, 0), (0, 1), (0, 0, 0), (0, 1, 0)]
    counts = [builder.count_entries_of(tokens) for tokens in ([], [1], [0], [0, 1, 0], [0, 0, 0], [0, 0, 1])]
    assert counts == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0])
def test_logits_that_are_not_finite_leave_lookups_tree(value):
    builder, _ = grow(lambda path: [value] * 3, start=[Node(0), Node(2, 0, 0.9, NodeSource.LOOKUP)])
    assert paths_of(builder.draft()) == [(2,)]


@pytest.mark.parametrize("seed", range(20))
def test_it_verifies_the_likeliest_nodes_of_the_tensor_versions_merged_tree(seed):
    def probabilities_after(path):
        rng = random.Random(str((seed, path)))
        weights = [0.1 + rng.random() ** 3 for _ in range(3)]
        return [weight / sum(weights) for weight in weights]

    rng = random.Random(seed)
    lookup = [
        Node(0),
        *(Node(rng.randrange(4), parent, 0.5 + rng.random() / 2, NodeSource.LOOKUP) for parent in range(3)),
    ]
    builder, paths_run = grow(probabilities_after, lookup, ALL_NODES_FREE, limit=(3, 6))

    drafted = [Node(0)]
    indices = {(): 0}
    for path in paths_run:
        for token, probability in enumerate(probabilities_after(path)):
            indices[(*path, token)] = len(drafted)
            drafted.append(Node(token, indices[path], probability))
    merged = merge_with_lookup(*(draft_from_trees([tree], 1, len(tree) - 1, CPU) for tree in (drafted, lookup)))
    calibration = torch.tensor([AcceptanceStats().weights(KEY)])
    likeliest = path_probabilities(merged, calibration)[0].topk(6).indices.tolist()

    draft = builder.draft()
    feedback = builder.feedback()
    assert set(paths_of(draft)) == {paths_of(merged.draft)[index] for index in likeliest}
    assert torch.equal(draft.ancestors(), ancestor_mask(draft.parents, max_depth=6))
    assert feedback.tokens[0, feedback.kept[0]].tolist() == draft.tokens[0].tolist()
