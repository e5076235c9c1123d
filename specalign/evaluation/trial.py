"""Tries a drafter on a few prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specalign.decoding.known_texts import KnownTexts
from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request, RoundStats
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.metrics import Acceptance
from specalign.target.chat import encode_chat
from specalign.target.runner import ModelRunner

# For a run that has no training prompts. No report uses them, so a choice that is made on them biases no report.
PROMPTS = (
    "Describe how a bicycle's gears work.",
    "Write a function that reverses the words of a sentence.",
    "A tank holds 84 litres and loses 7 an hour. When is it empty?",
)
NUM_TOKENS = 48  # in each answer, at most

_CHAIN_LENGTH = 3
_MIN_LOG_PROBABILITY = -20.0  # stands for a token outside the drafter's vocabulary


@dataclass(frozen=True)
class Trial:
    """The scores of a drafter on the trial prompts."""

    accepted_length: float  # of a greedy chain
    # Of the target's tokens, at the first draft position. It tells apart drafters whose acceptance is the same.
    log_likelihood: float


def try_drafter(target: ModelRunner, proposer: Proposer, prompts: Sequence[list[int]] = ()) -> Trial:
    """Decodes the prompts, or else `PROMPTS`, greedily with this drafter, and scores it."""
    prompts = prompts or [encode_chat(target.source.tokenizer, [{"role": "user", "content": text}]) for text in PROMPTS]
    decoder = Decoder(target, proposer, DraftShape.chain(_CHAIN_LENGTH))
    rounds: list[RoundStats] = []
    log_likelihood = 0.0
    for prompt in prompts:
        output = decoder.decode(prompt, NUM_TOKENS, SamplingParams(), target.source.stop_ids)
        rounds += output.rounds
        log_likelihood += _log_likelihood(target, proposer, prompt, output.token_ids)
    return Trial(accepted_length=Acceptance.of(rounds).accepted_length, log_likelihood=log_likelihood)


@torch.inference_mode()
def _log_likelihood(target: ModelRunner, proposer: Proposer, prompt: list[int], answer: list[int]) -> float:
    """Sums the drafter's log-probabilities of the answer. One that never samples gives no logits, and scores 0."""
    text = prompt + answer
    output = target(target.tensor([text]), aux_layer_ids=proposer.aux_layer_ids)
    hidden_states = {layer_id: states[0] for layer_id, states in output.hidden_states.items()}

    shape = DraftShape.chain(1)
    request = Request(prompt, len(answer) + 1, SamplingParams(temperature=1.0), seed=0)
    known = KnownTexts(target, proposer, [request], [text], [hidden_states], shape)

    total = 0.0
    for next_token in answer[1:]:
        draft = known.draft(known.sequences, shape)
        if draft.logits is not None:
            log_probabilities = draft.logits[0, 0].float().log_softmax(-1)
            total += max(_MIN_LOG_PROBABILITY, float(log_probabilities[next_token]))
        known.sequences[0].append_tokens([next_token])
    return total
