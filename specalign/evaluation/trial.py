"""Tries a drafter on a few fixed prompts. No report uses them, so a choice that is made here biases no report."""

from dataclasses import dataclass

import torch

from specalign.decoding.loop import Decoder
from specalign.decoding.proposer import Proposer
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.sequence import RoundStats
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.metrics import Acceptance
from specalign.target.chat import encode_chat
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner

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


def try_drafter(target: ModelRunner, proposer: Proposer) -> Trial:
    """Decodes the trial prompts greedily with this drafter, and scores it."""
    decoder = Decoder(target, proposer, DraftShape.chain(_CHAIN_LENGTH))
    rounds: list[RoundStats] = []
    log_likelihood = 0.0
    for text in PROMPTS:
        prompt = encode_chat(target.source.tokenizer, [{"role": "user", "content": text}])
        output = decoder.decode(prompt, NUM_TOKENS, SamplingParams(), target.source.stop_ids)
        rounds += output.rounds
        log_likelihood += _log_likelihood(target, proposer, prompt, output.token_ids)
    return Trial(accepted_length=Acceptance.of(rounds).accepted_length, log_likelihood=log_likelihood)


@torch.inference_mode()
def _log_likelihood(target: ModelRunner, proposer: Proposer, prompt: list[int], answer: list[int]) -> float:
    """Sums the drafter's log-probabilities of the answer. One that never samples gives no logits, and scores 0."""
    sequence = prompt + answer
    all_hidden_states = target(target.tensor(sequence)[None], aux_layer_ids=proposer.aux_layer_ids).hidden_states

    def hidden_states(start: int, stop: int) -> HiddenStates:
        return {layer_id: states[0, start:stop] for layer_id, states in all_hidden_states.items()}

    sampler = Sampler(SamplingParams(temperature=1.0), target.device, seed=0)
    proposer.start(prompt, hidden_states(0, len(prompt) - 1), sampler)

    total = 0.0
    for position in range(len(prompt), len(sequence) - 1):
        draft = proposer.propose(sequence[: position + 1], hidden_states(position - 1, position), DraftShape.chain(1))
        if draft.logits is not None:
            log_probabilities = draft.logits[0].float().log_softmax(-1)
            total += max(_MIN_LOG_PROBABILITY, float(log_probabilities[sequence[position + 1]]))
    return total
