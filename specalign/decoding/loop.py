"""Runs the decode loop, with continuous batching.

A request gets a slot of the KV cache, and a prefill, which generates its first token. It then takes part in rounds
(`round.py`), each of which takes these steps for the whole batch at once:

1. The draft policy drafts a chain or a tree of tokens for each running sequence.
2. The target runs one forward pass over all the drafts.
3. Rejection sampling accepts a path of each draft, and adds one token from the target: the recovered token after a
   rejection, or else the bonus token.
4. The KV cache keeps only the accepted path, and each sequence appends its new tokens.

Between rounds, the target's KV cache holds every token of a sequence but the newest. That one, the anchor token, is
the root of the next draft, so the next forward pass adds it to the cache.

Plain decoding is this loop with drafts of the anchor token alone. A single request is a batch of one.
"""

import time
from collections import abc
from contextlib import nullcontext

import torch

from specalign.decoding.batch import Batch
from specalign.decoding.draft import Draft
from specalign.decoding.finite import NonFiniteLogits
from specalign.decoding.policies.choice import make_policy
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.prefill import prefill_prompts, prefill_shared_prefix
from specalign.decoding.proposer import Proposer
from specalign.decoding.rejection_sampler import BLOCK, RejectionSampler
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.reservation import CacheReservation
from specalign.decoding.round import RoundRunner
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.scheduler import Scheduler
from specalign.decoding.sequence import Sequence
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.decoding.threads import FREE_CORES
from specalign.kernels.graphs import Graphs
from specalign.kernels.path import KernelPath
from specalign.target.runner import ModelRunner
from specalign.utils.errors import require


class Decoder:
    """Generates tokens for requests, with a target and any drafters. It serves one call at a time."""

    def __init__(
        self,
        target: ModelRunner,
        proposer: Proposer | abc.Sequence[Proposer] | None = None,
        shape: DraftShape = NO_DRAFT,
        clock: abc.Callable[[], float] = time.perf_counter,
        rule: str = BLOCK,
        costs: CostModel | None = None,
    ) -> None:
        """Chooses the draft policy from `shape`. With no proposer, decoding is plain.

        A fixed shape drafts with the first proposer, and ignores `costs`. Without `costs`, the adaptive policy loads or
        measures this machine's timings, and on a CPU corrects them as it decodes.

        `rule` is the verification rule. `clock` times the rounds for the output, and affects no decision.
        """
        proposers = [proposer] if isinstance(proposer, Proposer) else list(proposer or ())
        self.target = target
        self.clock = clock
        self.follows_load = target.device.type == "cpu"  # whether a round leaves busy cores alone
        self.shape = shape.at_most(proposers[0].max_depth) if proposers else NO_DRAFT
        self.aux_layer_ids = _union(proposer.aux_layer_ids for proposer in proposers)

        # Asking for the capture compiles the target's layers, which may change `target.layer_path`.
        capture = target.capture
        self._eager_reason = next(filter(None, (proposer.capture_unsupported_reason for proposer in proposers)), None)
        self.graphs = Graphs(None if self._eager_reason else capture)

        self.policy = make_policy(target, proposers, shape, costs)
        self.rejection_sampler = RejectionSampler(target, rule)
        self.round_runner = RoundRunner(target, self.policy, self.rejection_sampler, self.graphs)
        self._reservation = CacheReservation(target, self.policy, self.graphs)

    @property
    def kernel_path(self) -> dict[str, str]:
        """Names the kernels in use, and says whether rounds are captured. Any fallback comes with its reason."""
        graphs = KernelPath("on")
        if not self.graphs.is_on:
            graphs = KernelPath("off", self.graphs.failure or self._eager_reason or "they need compiled layers")
        why_not_compressed = [proposer.compression_unsupported_reason for proposer in self.policy.proposers]
        return {
            "linear": str(self.target.placement.linear),
            "layers": str(self.target.layer_path),
            "attention": str(self.target.attention_path),
            "verify": str(self.rejection_sampler.kernel_path),
            "graphs": str(graphs),
            "drafters": str(self.target.placement.drafter_path_given(why_not_compressed)),
        }

    @property
    def batch_unsupported_reason(self) -> str | None:
        """Says why this decoder takes only one sequence at a time, or is None if it takes batches."""
        if self.shape == NO_DRAFT:
            return None
        # Drafts are padded to one length, which a model that takes positions from its cache cannot ignore.
        reasons = [proposer.batch_unsupported_reason for proposer in self.policy.proposers]
        return next(filter(None, [*reasons, self.target.padding_unsupported_reason]), None)

    def decode(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sampling: SamplingParams,
        stop_ids: abc.Collection[int] = (),
        seed: int | None = None,
    ) -> RequestOutput:
        """Decodes one prompt to its end."""
        request = Request(prompt, max_new_tokens, sampling, stop_ids, seed)
        return self.decode_all([request])[0]

    def decode_all(
        self, requests: abc.Sequence[Request], batch_size: int = 1, verification_budget: int | None = None
    ) -> list[RequestOutput]:
        """Decodes the requests to their ends, and returns their outputs in the same order."""
        outputs = {}
        for sequence in self.run(requests, batch_size, verification_budget):
            if sequence.finish_reason:
                outputs[sequence.request_index] = sequence.to_output()
        return [outputs[index] for index in range(len(requests))]

    @torch.inference_mode()
    def run(
        self, requests: abc.Sequence[Request], batch_size: int = 1, verification_budget: int | None = None
    ) -> abc.Generator[Sequence, None, None]:
        """Decodes at most `batch_size` requests at a time, and yields a sequence each time that it has new tokens.

        The adaptive policy puts at most `verification_budget` tokens, anchor tokens included, into a round's pass.
        """
        if not requests:
            return
        # Padding after a prompt would enter a recurrent layer's state.
        pads_prompts = not self.target.is_recurrent
        scheduler = Scheduler(requests, batch_size, self.target.context_length, self.target.device, pads_prompts)
        reason = self.batch_unsupported_reason if scheduler.num_slots > 1 else None
        require(reason is None, f"This decoder answers one prompt at a time, because {reason}.")

        aux_layer_ids = _union([self.aux_layer_ids, *(request.aux_layer_ids for request in requests)])
        self._reservation.start(requests, scheduler.num_slots, self.target.context_length)
        self.policy.start(requests, verification_budget)

        try:
            is_first_prefill = True
            while scheduler.has_work:
                if updated := scheduler.admit():
                    self._prefill(updated, scheduler, aux_layer_ids, is_first_prefill)
                    is_first_prefill = False
                else:
                    batch = scheduler.batch(is_captured=self.graphs.is_on)
                    self._round(batch, aux_layer_ids)
                    updated = batch.sequences

                for sequence in updated:
                    if sequence.finish_reason:
                        self._collect_hidden_states(sequence)
                        scheduler.finish(sequence)
                        self.policy.finish(sequence)
                yield from updated
        except NonFiniteLogits:
            # A masked NaN in a cache would still spoil the next call's attention.
            self._reservation.release()
            raise
        finally:
            # Sequences are left only if the caller closed the generator, or after an error.
            for sequence in scheduler.running:
                self.policy.finish(sequence)

    def _round(self, batch: Batch, aux_layer_ids: tuple[int, ...]) -> None:
        """Drafts, verifies and appends at least one token to every sequence."""
        start_time = self.clock()
        self._reservation.extend(batch.sequences)

        with FREE_CORES.limit_threads() if self.follows_load else nullcontext():
            results = self.round_runner.run(batch, aux_layer_ids)
        for sequence, result in zip(batch.sequences, results, strict=True):
            sequence.advance(result)

        seconds = self.clock() - start_time
        for sequence in batch.sequences:
            sequence.record_round_time(seconds, batch_size=len(batch.sequences))

    def _prefill(
        self, sequences: list[Sequence], scheduler: Scheduler, aux_layer_ids: tuple[int, ...], is_first: bool
    ) -> None:
        """Runs the target over the prompts, generates each one's first token, and starts every drafter."""
        start_time = self.now()
        if is_first and scheduler.shared_prefix:
            prefill_shared_prefix(self.target, scheduler.shared_prefix, scheduler.num_slots, aux_layer_ids)

        batch = Batch(sequences, self.target.device)
        logits = prefill_prompts(self.target, batch, len(scheduler.shared_prefix), aux_layer_ids)

        # Verifying a draft with no drafted tokens samples just the bonus token.
        inputs = batch.inputs(max_depth=0, max_nodes=0)
        paths_and_tokens = self.rejection_sampler(inputs, Draft.root(inputs.anchors), logits)
        for sequence, first_tokens in zip(sequences, paths_and_tokens[:, 1].tolist(), strict=True):
            sequence.append_tokens(first_tokens)

        for drafter in self.policy.drafters:
            drafter.start(sequences)

        seconds = self.now() - start_time
        for sequence in sequences:
            sequence.prefill_seconds = seconds / len(sequences)

    def _collect_hidden_states(self, sequence: Sequence) -> None:
        """Copies the hidden states that a finished request asked for to the host, before its slot is reused."""
        if layer_ids := sequence.request.aux_layer_ids:
            entries = torch.arange(len(sequence.token_ids) - 1, device=self.target.device)[None]
            on_device = self.target.cache.read_hidden_states(self.target.tensor([sequence.slot]), entries, layer_ids)
            sequence.hidden_states = {layer_id: states[0].cpu() for layer_id, states in on_device.items()}

    def now(self) -> float:
        """Reads the clock, after waiting for the device to finish its queued work."""
        self.target.wait()
        return self.clock()


def _union(layer_id_lists: abc.Iterable[abc.Sequence[int]]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(layer_id for layer_ids in layer_id_lists for layer_id in layer_ids))
