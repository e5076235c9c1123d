"""The hidden-state store, and the sources that prefetch from it and share it."""

import random
import threading

import pytest
import tiny
import torch

from specalign.data.batches import make_batch
from specalign.data.hidden_state_source import ModelHiddenStates, SharedHiddenStates, StoredHiddenStates
from specalign.data.hidden_state_store import HiddenStateStore, HiddenStateWriter, record_bytes
from specalign.data.layout import arrange
from specalign.target.hidden_states import FINAL_LAYER_ID

LAYER_IDS = [FINAL_LAYER_ID, 2]
TOKENS = [5, 6, 7]


def states_of(row_id, dtype=torch.float32):
    return {layer_id: (torch.arange(24).view(3, 8) + 100 * row_id + layer_id).to(dtype) for layer_id in LAYER_IDS}


def write_rows(folder, row_ids, dtype=torch.float32):
    writer = HiddenStateWriter(folder)
    for row_id in row_ids:
        writer.append(row_id, TOKENS, states_of(row_id, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_many_examples_are_two_files_of_the_forecast_size(tmp_path, dtype):
    write_rows(tmp_path, range(50), dtype)
    write_rows(tmp_path, range(50), dtype)  # as a resumed command would
    assert len(list(tmp_path.iterdir())) == 2
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 50 * len(LAYER_IDS) * record_bytes(3, 8, dtype)

    store = HiddenStateStore(tmp_path)
    assert store.has([49, 50], LAYER_IDS).tolist() == [True, False] and not store.has([0], [1]).any()
    torch.testing.assert_close(store.read(7, TOKENS, LAYER_IDS), states_of(7, dtype))
    torch.testing.assert_close(store.read(7, TOKENS[:2], [2]), {2: states_of(7, dtype)[2][:2]})


def test_a_full_file_is_followed_by_another(tmp_path, monkeypatch):
    monkeypatch.setattr("specalign.data.hidden_state_store._MAX_FILE_BYTES", 1000)
    write_rows(tmp_path, range(12))
    assert len(list(tmp_path.glob("*.data"))) == 3
    store = HiddenStateStore(tmp_path)
    torch.testing.assert_close(
        [store.read(row, TOKENS, LAYER_IDS) for row in range(12)], list(map(states_of, range(12)))
    )


def test_states_are_given_only_for_their_own_tokens(tmp_path):
    write_rows(tmp_path, [0])
    assert HiddenStateStore(tmp_path).read(0, [5, 6, 8], LAYER_IDS) is None
    assert HiddenStateStore(tmp_path).read(0, [*TOKENS, 8], LAYER_IDS) is None

    HiddenStateWriter(tmp_path).append(0, [5, 6, 8], states_of(1))
    torch.testing.assert_close(HiddenStateStore(tmp_path).read(0, [5, 6, 8], LAYER_IDS), states_of(1))


@pytest.mark.parametrize("suffix", [".data", ".index"])
def test_any_damage_loses_states_and_never_changes_them(tmp_path, suffix, caplog):
    write_rows(tmp_path, range(4))
    (path,) = tmp_path.glob(f"*{suffix}")
    whole = path.read_bytes()
    rng = random.Random(0)

    for trial in range(150):
        position = rng.randrange(len(whole))
        flipped = bytearray(whole)
        flipped[position] ^= 1 << rng.randrange(8)
        path.write_bytes(flipped if trial % 3 else whole[:position])

        store = HiddenStateStore(tmp_path)
        found = {row_id: store.read(row_id, TOKENS, LAYER_IDS) for row_id in range(4)}
        assert None in found.values()
        for row_id, states in found.items():
            assert states is None or all(torch.equal(states[key], states_of(row_id)[key]) for key in LAYER_IDS)

    path.unlink()
    assert not HiddenStateStore(tmp_path).has(range(4), LAYER_IDS).any()
    assert "recomputed" in caplog.text


class CountingSource(ModelHiddenStates):
    def __init__(self, runner):
        super().__init__(runner)
        self.row_ids = []

    def read(self, layout, layer_ids):
        self.row_ids += [example.row_id for example in layout.examples]
        return super().read(layout, layer_ids)


@pytest.fixture
def examples(zoo):
    return [example.truncated(len(example.input_ids) - 5 * index) for index, example in enumerate(zoo.rows("llama"))]


def store_examples(folder, target, examples):
    writer = HiddenStateWriter(folder)
    for example in examples:
        batch = make_batch([example], LAYER_IDS, ModelHiddenStates(target))
        writer.append(example.row_id, example.input_ids[:-1], {key: batch.hidden_states[key][0] for key in LAYER_IDS})


def at_tokens(batch):
    return {key: states.flatten(0, 1)[batch.columns.padded_indices] for key, states in batch.hidden_states.items()}


@pytest.mark.parametrize("pack_to", [None, 60])
@pytest.mark.parametrize(("stored", "recomputed"), [([0, 1, 3], [0, 2]), ([0], [0, 1, 2, 3])])
def test_only_missing_and_damaged_examples_are_recomputed(zoo, examples, tmp_path, pack_to, stored, recomputed):
    target = zoo.target("llama")
    store_examples(tmp_path, target, [examples[index] for index in stored])
    with next(tmp_path.glob("*.data")).open("r+b") as file:
        file.write(b"damage")

    fallback = CountingSource(target)
    batch = make_batch(examples, LAYER_IDS, StoredHiddenStates(HiddenStateStore(tmp_path), fallback), pack_to)
    expected = make_batch(examples, LAYER_IDS, ModelHiddenStates(target), pack_to)
    torch.testing.assert_close(at_tokens(batch), at_tokens(expected), rtol=1e-4, atol=1e-4)
    assert sorted(fallback.row_ids) == recomputed


def test_the_next_step_is_read_while_this_one_runs(zoo, examples, tmp_path):
    target = zoo.target("llama")
    store_examples(tmp_path, target, examples)
    options = {"method_options": {"layers": [2]}, "batch_size": 1, "max_steps": 3}
    trainer, schedule = tiny.make_trainer("eagle3", target, examples, **options)

    was_read = {example.row_id: threading.Event() for example in examples}

    class WatchedStore(HiddenStateStore):
        def read(self, row_id, *arguments):
            was_read[row_id].set()
            return super().read(row_id, *arguments)

    def loss_that_waits(*arguments, loss=trainer.method.loss):
        (next_row,) = schedule.rows(min(trainer.progress.step + 2, 3))
        assert was_read[next_row].wait(timeout=30)
        return loss(*arguments)

    trainer.source = StoredHiddenStates(WatchedStore(tmp_path), CountingSource(target))
    trainer.method.loss = loss_that_waits
    assert len(list(trainer.steps(examples, schedule))) == 3
    assert sum(event.is_set() for event in was_read.values()) == 3


def test_a_shared_batch_is_computed_once_and_kept_only_until_its_last_read(zoo, examples):
    source = CountingSource(zoo.target("llama"))
    shared = SharedHiddenStates(source, LAYER_IDS)
    for _ in range(2):
        shared.prefetch(arrange(examples, None), [FINAL_LAYER_ID])

    assert make_batch(examples, [], shared).hidden_states.keys() == {FINAL_LAYER_ID}
    assert make_batch(examples, [2], shared).hidden_states.keys() == set(LAYER_IDS)
    assert len(source.row_ids) == len(examples)
    make_batch(examples, [], shared)
    assert len(source.row_ids) == 2 * len(examples)
