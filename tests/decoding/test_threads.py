"""Checks the choice of threads against a scripted load. scripts/benchmarks/wait_policy.py measures the speed."""

import itertools
from types import SimpleNamespace

import pytest
import tiny
import torch

from specalign.decoding import loop, threads
from specalign.decoding.sampling import SamplingParams


@pytest.fixture
def machine(monkeypatch):
    """Stands for two cores. Other programs take `load` of them, and `pass_time` moves the clock."""
    state = SimpleNamespace(seconds=1.0, others=0.0, load=0.0)

    def pass_time(seconds):
        state.seconds += seconds
        state.others += seconds * state.load

    state.pass_time = pass_time
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: state.seconds))
    monkeypatch.setattr(threads, "_read_load", lambda: threads._Reading(state.seconds, state.others, 2))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield state
    torch.set_num_threads(before)


def test_threads_follow_the_load_during_rounds(machine, monkeypatch):
    cores = threads.FreeCores()

    def threads_under(load, num_rounds=8):
        machine.load = load
        for _ in range(num_rounds):
            with cores.limit_threads():
                machine.pass_time(0.04)
                used = torch.get_num_threads()
            assert torch.get_num_threads() == 2
        return used

    assert [threads_under(load) for load in (0, 0.3, 0.7, 2, 0)] == [2, 2, 1, 1, 2]
    machine.load = 2
    machine.pass_time(5)
    assert threads_under(0, num_rounds=1) == 2

    monkeypatch.setenv(threads.FIXED_VARIABLE, "1")
    assert threads_under(2) == 2


@tiny.needs_x86
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_changing_number_of_threads_changes_no_token(zoo, machine, monkeypatch, temperature):
    target = zoo.target("llama")
    prompts = tiny.random_prompts(3)
    expected = tiny.answer_batch(target, prompts, 12, SamplingParams(temperature))

    cores = threads.FreeCores()
    counts = itertools.cycle([1, 2])
    monkeypatch.setattr(cores, "_update", lambda: setattr(cores, "_count", next(counts)))
    monkeypatch.setattr(loop, "FREE_CORES", cores)
    outputs = tiny.answer_batch(target, prompts, 12, SamplingParams(temperature))
    assert cores._has_logged
    assert [output.token_ids for output in outputs] == [output.token_ids for output in expected]
