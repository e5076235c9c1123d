"""The draft-and-verify loop. Plain decoding is the same loop with nothing drafted."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specalign.decoding.draft import Draft, Proposer, tree_depth
from specalign.decoding.sampling import Sampler, Sampling
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.errors import require
from specalign.kernels.graphs import Graphs, Tensors
from specalign.kernels.verify import VerifyInputs, choose_verifier, verify_reference
from specalign.target.chat import through_first_stop
from specalign.target.model import LAST, LanguageModel


class Round(NamedTuple):
    offered: int  # the depth of the draft
    accepted: int  # drafted tokens that reached the output
    emitted: int  # those and the target's own token, unless a stop token came first


@dataclass(frozen=True)
class Decoded:
    token_ids: list[int]  # the first comes from the prefill, the rest from the rounds
    finish_reason: str
    rounds: list[Round]
    prefill_seconds: float
    decode_seconds: float
    round_seconds: Sequence[float] = ()
    confidences: Sequence[list[float]] = ()  # each round's `Draft.confidences`, or none


def as_lists(confidences: Sequence[Tensor | None]) -> list[list[float]]:
    """With one read from the device."""
    given = [chances for chances in confidences if chances is not None]
    values = iter(torch.cat(given).tolist() if given else ())
    return [[] if chances is None else list(islice(values, len(chances))) for chances in confidences]


class Decoder:
    def __init__(
        self,
        target: LanguageModel,
        proposer: Proposer | None = None,
        shape: DraftShape = NO_DRAFT,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if shape.is_tree:
            require(proposer and proposer.drafts_trees, f"This drafter drafts only chains, not {shape}.")
            require(
                target.tree_obstacle is None,
                f"{target.source.name} cannot verify {shape}: {target.tree_obstacle}. Use a chain.",
            )
        self.target, self.proposer, self.clock = target, proposer, clock
        self.shape = shape.at_most(proposer.max_depth) if proposer else NO_DRAFT
        self.verifier, verify_path = choose_verifier(target.device)
        self._cache = target.request_cache
        self._graphs = Graphs(None if self.verifier is verify_reference else target.capture)
        self.kernel_path = {
            "linear": str(target.placement.linear),
            "layers": str(target.layer_path),
            "verify": str(verify_path),
        }

    @torch.inference_mode()
    def decode(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: Sampling,
        stop_ids: Collection[int] = (),
        seed: int | None = None,
    ) -> Decoded:
        target, proposer = self.target, self.proposer
        end = min(len(prompt) + max_new_tokens, target.context_length)
        taps = proposer.taps if proposer else ()
        sampler, cache, rounds = Sampler(sampling, target.device, seed), self._cache, []
        confidences = []

        started = self.now()
        cache.clear()
        output = target(target.tensor(prompt)[None], cache, taps=taps, logits_at=LAST)
        _, first, _ = self._verify(output.logits[0], Draft.chain(target.tensor(prompt[-1:])), prompt, sampler)
        sequence = prompt + first
        if proposer:
            proposer.start(prompt, {tap: states[0, :-1] for tap, states in output.features.items()}, sampler)
        features = {tap: states[0, -1:] for tap, states in output.features.items()}
        ends = [self.now()]

        while len(sequence) < end and sequence[-1] not in stop_ids:
            # A round emits one token more than it accepts, so this depth cannot overshoot the end.
            shape = self.shape.at_most(end - len(sequence) - 1)
            if proposer and shape.depth:
                draft = proposer.propose(sequence, features, shape)
            else:
                draft = Draft.chain(target.tensor(sequence[-1:]))
            output = target.read(draft.tokens, cache, draft.ancestry, taps)
            path, emitted, offered = self._verify(output.logits[0], draft, sequence, sampler)
            cache.keep(len(sequence) - 1, path)
            features = {tap: states[0, target.tensor(path)] for tap, states in output.features.items()}
            emitted = through_first_stop(emitted, stop_ids)
            sequence += emitted
            rounds.append(Round(offered, min(len(path) - 1, len(emitted)), len(emitted)))
            confidences.append(draft.confidences)
            ends.append(self.clock())

        reason = "stop" if sequence[-1] in stop_ids else "length"
        seconds = ends[0] - started, self.now() - ends[0], [end - start for start, end in pairwise(ends)]
        return Decoded(sequence[len(prompt) :], reason, rounds, *seconds, as_lists(confidences))

    def _verify(
        self, logits: Tensor, draft: Draft, sequence: list[int], sampler: Sampler
    ) -> tuple[list[int], list[int], int]:
        """The accepted path through the draft, the token emitted at each of its nodes, and the draft's depth."""
        sampling = sampler.sampling
        if sampling.repetition_penalty != 1.0:
            history = self.target.tensor(sequence).expand(len(logits), -1)
            logits = sampling.penalise(logits, torch.cat([history, draft.paths()], dim=1))
        uniforms = None if sampling.is_greedy else sampler.uniforms(len(logits), 2)
        inputs = logits, draft.tokens, draft.parents, sampling.temperature, uniforms, sampling.floors(logits)
        (verdict,) = self._graphs.run(self._verdict, *inputs, draft.logits)
        # The only place in a round where the host waits for the device.
        path, tokens, parents = verdict.tolist()
        length = sum(node >= 0 for node in path)
        return path[:length], tokens[:length], tree_depth(parents)

    def _verdict(self, *fields: Any) -> Tensors:
        inputs = VerifyInputs(*fields)
        verdict = self.verifier(inputs)
        return (torch.cat([verdict, inputs.parents[None].to(verdict.device)]),)

    def now(self) -> float:
        if self.target.device.type == "cuda":
            torch.cuda.synchronize(self.target.device)
        return self.clock()
