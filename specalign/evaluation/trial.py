"""A quick trial of a drafter. Its prompts are its own, so that nothing is chosen on those that a report uses."""

from dataclasses import dataclass

import torch

from specalign.decoding.draft import Proposer
from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.metrics import Acceptance
from specalign.target.chat import encode_chat
from specalign.target.runner import ModelRunner

PROMPTS = (
    "Describe how a bicycle's gears work.",
    "Write a function that reverses the words of a sentence.",
    "A tank holds 84 litres and loses 7 an hour. When is it empty?",
)
NUM_TOKENS = 48
_FLOOR = -20.0  # for a token outside the drafter's vocabulary


@dataclass(frozen=True)
class Trial:
    accepted_length: float  # as a chain of three
    # Of the target's tokens, at the first draft position. It tells apart drafters that acceptance cannot.
    log_likelihood: float


def try_drafter(target: ModelRunner, proposer: Proposer) -> Trial:
    decoder, rounds, total = Decoder(target, proposer, DraftShape.chain(3)), [], 0.0
    for text in PROMPTS:
        prompt = encode_chat(target.source.tokenizer, [{"role": "user", "content": text}])
        decoded = decoder.decode(prompt, NUM_TOKENS, SamplingParams(), target.source.stop_ids)
        rounds += decoded.rounds
        total += _log_likelihood(target, proposer, prompt, prompt + decoded.token_ids)
    return Trial(Acceptance.of(rounds).accepted_length, total)


@torch.inference_mode()
def _log_likelihood(target: ModelRunner, proposer: Proposer, prompt: list[int], text: list[int]) -> float:
    """0 for a drafter that never samples, and so shows no logits."""
    hidden_states, total = target(target.tensor(text)[None], aux_layer_ids=proposer.aux_layer_ids).hidden_states, 0.0
    before = {layer_id: states[0, : len(prompt) - 1] for layer_id, states in hidden_states.items()}
    proposer.start(prompt, before, Sampler(SamplingParams(1.0), target.device, 0))
    for anchor in range(len(prompt), len(text) - 1):
        newest = {layer_id: states[0, anchor - 1 : anchor] for layer_id, states in hidden_states.items()}
        logits = proposer.propose(text[: anchor + 1], newest, DraftShape.chain(1)).logits
        total += 0 if logits is None else max(_FLOOR, float(logits[0].float().log_softmax(-1)[text[anchor + 1]]))
    return total
