"""Checks the batch size that `stage=generate` chooses by default. A patch gives the CPU a GPU's free memory."""

import json
import signal
from types import SimpleNamespace

import pytest
import tiny
import torch

from specalign.data.corpus import Corpus
from specalign.generation import answering, batch_size
from specalign.utils.signals import Stopped

NUM_PROMPTS = 24
ROUNDING_NOTICE = "rounding depends on the batch"

# A prefill of the tiny model is planned with 5.5 MB, and a short sequence with about 0.4 MB.
LITTLE_MEMORY = 9_000_000
MORE_MEMORY = 12_000_000


@pytest.fixture
def generate(zoo, tmp_path):
    """Returns a function that runs `stage=generate` with so many bytes free on a GPU, and returns the corpus's id."""
    tiny.write_prompts(tmp_path / "data.jsonl", NUM_PROMPTS)
    common = [f"target.model={zoo.folder('llama')}", f"data.path={tmp_path}/data.jsonl", "generate.max_new_tokens=10"]

    def run(name, *settings, free_bytes=None):
        with pytest.MonkeyPatch.context() as patched:
            for module in (answering, batch_size):
                patched.setattr(module, "free_gpu_bytes", lambda _: free_bytes)
            tiny.command("stage=generate", f"run_dir={tmp_path / name}", *common, *settings)
        return Corpus(tmp_path / name / "corpus").id

    return run


@pytest.fixture
def spy(monkeypatch):
    """Records each call of `generate_plain`. Generation stops once, when `limit` answers are done."""
    record = SimpleNamespace(calls=[], answered=[], limit=None)
    generate_plain = answering.generate_plain

    def recorded(target, requests, size, *arguments):
        call = SimpleNamespace(prompts=[request.prompt for request in requests], batch_size=size)
        record.calls.append(call)

        for index, output in generate_plain(target, requests, size, *arguments):
            call.num_slots = target.cache.num_slots
            call.cache_bytes = target.cache.num_bytes
            if len(record.answered) == record.limit:
                record.limit = None
                raise Stopped(signal.SIGTERM)
            record.answered.append(requests[index].prompt)
            yield index, output

    monkeypatch.setattr(answering, "generate_plain", recorded)
    return record


def test_a_cpu_answers_32_prompts_at_a_time(generate, spy, caplog):
    assert batch_size.free_gpu_bytes(torch.device("cpu")) is None
    generate("run")
    assert [call.batch_size for call in spy.calls] == [32]
    assert ROUNDING_NOTICE not in caplog.text


def test_the_batch_follows_the_free_memory_and_its_cache_fits(generate, spy):
    generate("little", free_bytes=LITTLE_MEMORY)
    generate("more", free_bytes=MORE_MEMORY)

    little, more = spy.calls
    assert 1 < little.batch_size < more.batch_size < NUM_PROMPTS
    assert (little.num_slots, more.num_slots) == (little.batch_size, more.batch_size)
    assert little.cache_bytes < LITTLE_MEMORY
    assert more.cache_bytes < MORE_MEMORY

    # The difference leaves out the room for a prefill, which is large next to so small a cache.
    extra_memory = MORE_MEMORY - LITTLE_MEMORY
    assert 0.6 * extra_memory < more.cache_bytes - little.cache_bytes < extra_memory


def test_with_no_memory_to_spare_one_prompt_is_answered_at_a_time(generate, spy):
    generate("run", free_bytes=0)
    assert [call.batch_size for call in spy.calls] == [1]
    assert len(spy.answered) == NUM_PROMPTS


@pytest.mark.parametrize("temperature", [0, 1])
def test_short_prompts_get_a_larger_batch_and_the_corpus_is_that_of_a_fixed_batch(generate, spy, tmp_path, temperature):
    with (tmp_path / "data.jsonl").open("a") as data:
        for index in range(4):
            message = {"role": "user", "content": f"{index}" + "?" * 150}
            data.write(json.dumps({"category": "a", "messages": [message]}) + "\n")

    sampling = f"generate.temperature={temperature}"
    corpus_id = generate("free", sampling, free_bytes=LITTLE_MEMORY)

    long, short = spy.calls
    assert (len(long.prompts), len(short.prompts)) == (4, NUM_PROMPTS)
    assert min(map(len, long.prompts)) > 150 > max(map(len, short.prompts))
    assert long.num_slots == long.batch_size < short.batch_size == short.num_slots
    assert corpus_id == generate("fixed", sampling, "generate.batch_size=3")


def test_the_log_says_that_rounding_depends_on_the_batch_unless_its_size_is_set(generate, spy, caplog):
    generate("fixed", "generate.batch_size=3", free_bytes=MORE_MEMORY)
    assert {call.batch_size for call in spy.calls} == {3}
    assert ROUNDING_NOTICE not in caplog.text

    generate("free", free_bytes=MORE_MEMORY)
    assert caplog.text.count(ROUNDING_NOTICE) == 1
    assert "Set generate.batch_size" in caplog.text
    assert f"{NUM_PROMPTS} prompts, {spy.calls[-1].batch_size} at a time" in caplog.text


def test_an_interrupted_run_answers_again_only_the_sequences_in_flight(generate, spy):
    # Stock layers are not batch-invariant, so with a fixed batch size they would repeat a whole group.
    stock = "target.layer_kernel=stock"
    spy.limit = 7
    with pytest.raises(Stopped):
        generate("interrupted", stock, free_bytes=LITTLE_MEMORY)
    finished = list(spy.answered)
    corpus_id = generate("interrupted", stock, free_bytes=MORE_MEMORY)

    first, second = spy.calls
    assert len(finished) == 7
    assert second.prompts == [prompt for prompt in first.prompts if prompt not in finished]
    assert len(spy.answered) == NUM_PROMPTS
    assert corpus_id == generate("uninterrupted", stock, "generate.batch_size=4")
