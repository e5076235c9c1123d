"""Tests continuous batching, in which a finished sequence's slot goes to the next prompt."""

import pytest
import tiny
import torch
from test_decoder import CHAIN_ONLY_FAMILIES, OTHER_FAMILIES

from specalign import UserError
from specalign.decoding import scheduler
from specalign.decoding.loop import Decoder
from specalign.decoding.request import Request
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.target.hidden_states import FINAL_LAYER_ID

STOPS = set(range(0, tiny.NUM_TOKENS, 9))
TEMPLATE = [4, 77, 130, 8, 21, 250, 3, 90, 11, 12]


def assert_equal_single_answers(target, prompts, batch_size):
    sampling = SamplingParams(repetition_penalty=1.2)
    progress = []
    answers = tiny.answer_batch(
        target, prompts, 20, sampling, STOPS, [2, FINAL_LAYER_ID], batch_size, on_progress=progress.append
    )
    assert len({len(answer.token_ids) for answer in answers}) > 1
    assert sum(progress) == len(prompts) * 20
    for prompt, answer in zip(prompts, answers, strict=True):
        alone = Decoder(target).decode(prompt, 20, sampling, STOPS)
        assert (answer.token_ids, answer.finish_reason) == (alone.token_ids, alone.finish_reason)
        hidden_states = target(
            torch.tensor([prompt + answer.token_ids[:-1]]), aux_layer_ids=[2, FINAL_LAYER_ID]
        ).hidden_states
        torch.testing.assert_close(
            answer.hidden_states,
            {layer_id: states[0] for layer_id, states in hidden_states.items()},
            atol=5e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize("template", [[], TEMPLATE], ids=["nothing shared", "a shared prefix"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
def test_batched_answers_equal_single_ones(zoo, family, template):
    assert_equal_single_answers(zoo.target(family), [template + prompt for prompt in [*tiny.random_prompts(8), [7]]], 3)


@pytest.mark.parametrize("family", ["bloom", "gpt_neo", "opt", "llama4_text", "deepseek_v3"])
def test_other_layouts_of_positions_and_keys_are_refilled(tmp_path, family):
    target = tiny.load(tiny.make_model(tmp_path, family, **(OTHER_FAMILIES | CHAIN_ONLY_FAMILIES)[family]))
    assert_equal_single_answers(target, [TEMPLATE + prompt for prompt in tiny.random_prompts(6)], 2)


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_prompts_of_nearly_one_length_share_a_prefill(zoo, family):
    prompts = [TEMPLATE + (prompt * 20)[: 40 + index] for index, prompt in enumerate(tiny.random_prompts(5))]
    assert_equal_single_answers(zoo.target(family), prompts, 24)


@pytest.mark.parametrize("drafter", [None, "eagle3", "dspark", "distill"])
def test_a_long_prompt_is_prefilled_in_chunks_that_change_nothing(zoo, monkeypatch, drafter):
    target = zoo.target("llama")
    proposer = StoredDrafter.open(zoo.trained("llama", drafter)[1]).load(target) if drafter else None
    decoder = Decoder(target, proposer, DraftShape.chain(3))
    requests = [Request(TEMPLATE * 3 + prompt * 5, 12, SamplingParams()) for prompt in tiny.random_prompts(3)]
    whole = decoder.decode_all(requests, batch_size=2)

    monkeypatch.setitem(scheduler._CHUNK_SIZES, "cpu", 16)
    pass_sizes = []
    embedding = target.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: pass_sizes.append(args[0].numel())):
        chunked = decoder.decode_all(requests, batch_size=2)

    assert max(pass_sizes) == 16
    assert [(output.token_ids, output.rounds) for output in chunked] == [
        (output.token_ids, output.rounds) for output in whole
    ]


@pytest.mark.parametrize("drafter", ["eagle3", "distill"])
def test_the_caches_grow_under_an_answer_that_is_longer_than_was_reserved(zoo, monkeypatch, drafter):
    monkeypatch.setattr("specalign.decoding.reservation._FIRST_ANSWER_TOKENS", 4)
    target = tiny.load(zoo.folder("llama"))
    proposer = StoredDrafter.open(zoo.trained("llama", drafter)[1]).load(target)
    requests = [Request(prompt, 200, SamplingParams()) for prompt in tiny.random_prompts(2)]

    capacities = set()
    for sequence in Decoder(target, proposer, DraftShape.chain(3)).run(requests, batch_size=2):
        capacities.add(target.cache.capacity)
        if sequence.finish_reason:
            expected = tiny.reference_answer(zoo.reference("llama"), sequence.request.prompt, 200, eos_token_id=None)
            assert sequence.to_output().token_ids == expected
    assert capacities == {128, 256}


def test_no_work_is_wasted(zoo):
    target = zoo.target("qwen2")
    input_counts = []
    logit_counts = []
    prompts = [TEMPLATE + prompt for prompt in tiny.random_prompts(12)]
    with (
        target.model.get_input_embeddings().register_forward_hook(
            lambda _, args, __: input_counts.append(args[0].numel())
        ),
        target.model.lm_head.register_forward_hook(lambda _, __, logits: logit_counts.append(logits.shape[:2].numel())),
    ):
        lengths = [len(answer.token_ids) for answer in tiny.answer_batch(target, prompts, 20, None, STOPS, (), 3)]
    assert sum(logit_counts) == sum(lengths)
    num_prompt_tokens = len(TEMPLATE) + sum(len(prompt) - len(TEMPLATE) for prompt in prompts)
    assert sum(input_counts) == num_prompt_tokens + sum(length - 1 for length in lengths)
    # The batch stays full until the last prompt has started. A prefill has more inputs than logits.
    steps = [count for count, num_inputs in zip(logit_counts, input_counts, strict=True) if count == num_inputs]
    assert steps == sorted(steps, reverse=True)
    assert len(steps) <= sum(lengths) / 3 + max(lengths)


def test_a_sequence_that_overflowed_does_not_affect_the_next_in_its_slot(zoo):
    target = tiny.load(zoo.folder("qwen2"), layers="stock")
    prompts = [[200, *TEMPLATE], TEMPLATE, [8, 9]]
    expected = tiny.answer_batch(target, prompts[2:], 6)[0].token_ids
    target.head.embedding_weight[200] = torch.inf
    assert 200 not in expected
    decoder = Decoder(target)
    with pytest.raises(UserError, match="NaN or infinite"):
        tiny.answer_batch(target, prompts, 6, batch_size=2, decoder=decoder)
    assert tiny.answer_batch(target, prompts[1:], 6, batch_size=2, decoder=decoder)[1].token_ids == expected


def test_an_answer_ends_at_the_context(zoo):
    prompts = [(TEMPLATE * 30)[:length] for length in (255, 250, 12)]
    answers = tiny.answer_batch(zoo.target("gpt2"), prompts, 10, batch_size=2)
    assert [len(answer.token_ids) for answer in answers] == [1, 6, 10]


def test_a_sampled_sequence_does_not_depend_on_its_batch(zoo):
    def answer(prompts, seeds):
        return tiny.answer_batch(zoo.target("llama"), prompts, 12, SamplingParams(1.0), (), (), 2, seeds)[0].token_ids

    prompts = tiny.random_prompts(3)
    assert answer(prompts, [8, 7, 9]) == answer(prompts[:1], [8]) != answer(prompts[:1], [9])
