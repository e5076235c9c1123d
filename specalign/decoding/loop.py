"""Runs the speculative decode loop, with continuous batching.

A request starts with a prefill, which generates its first token. It then takes part in rounds (`Decoder._round`):

1. The draft policy drafts a chain or a tree of tokens for each running sequence.
2. The target runs one forward pass over all the drafts.
3. Rejection sampling accepts a path of each draft, and adds one token from the target: the recovered token after a
   rejection, or else the bonus token.
4. Each sequence appends those tokens, and rolls its KV cache back to the accepted path.

Between rounds, the target's KV cache holds every token of a sequence but the newest. That one, the anchor token, is
the root of the next draft, so the next forward pass adds it to the cache.

Plain decoding is this loop with drafts of the anchor token alone. A single request is a batch of one.
"""

import time
from collections import abc, deque

import torch

from specalign.decoding.draft import Draft
from specalign.decoding.lookup import LookupProposer
from specalign.decoding.policies.adaptive import AdaptiveDraftPolicy
from specalign.decoding.policies.base import DraftPolicy
from specalign.decoding.policies.cost_files import load_costs
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.policies.fixed import FixedDraftPolicy
from specalign.decoding.proposer import Proposer
from specalign.decoding.rejection_sampler import BLOCK, RejectionSampler
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.sampling import Sampler, SamplingParams
from specalign.decoding.sequence import DrafterState, Sequence
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.target.hidden_states import HiddenStates
from specalign.target.model_output import LAST_POSITION, ModelOutput
from specalign.target.packed_cache import (
    PackedCache,
    PackedCacheView,
    SequenceCache,
    StepInput,
    forward_sequences,
    prefill,
)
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
        measures this machine's timings.

        `rule` is the verification rule. `clock` times the rounds for the output, and affects no decision.
        """
        proposers = [proposer] if isinstance(proposer, Proposer) else list(proposer or ())
        if shape.is_tree:
            _require_tree_support(target, proposers, shape)

        self.target = target
        self.clock = clock
        self.rejection_sampler = RejectionSampler(target, rule)
        self.shape = shape.at_most(proposers[0].max_depth) if proposers else NO_DRAFT
        # Asking for this cache compiles the target's layers, which may change `target.layer_path`.
        self._single_sequence_cache = target.request_cache
        self.policy = _make_policy(target, proposers, self.shape, costs)

        aux_layer_ids = [layer_id for proposer in proposers for layer_id in proposer.aux_layer_ids]
        self.aux_layer_ids = tuple(dict.fromkeys(aux_layer_ids))
        self.kernel_path = {
            "linear": str(target.placement.linear),
            "layers": str(target.layer_path),
            "verify": str(self.rejection_sampler.kernel_path),
        }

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
        """Decodes with continuous batching, and yields a sequence each time that it has new tokens.

        Whenever fewer than `batch_size` sequences are running, the next request is prefilled alone and joins them. The
        adaptive policy puts at most `verification_budget` tokens, anchor tokens included, into a round's forward pass.
        """
        is_batched = min(batch_size, len(requests)) > 1
        batch_cache = PackedCache() if is_batched else None
        waiting = deque(enumerate(requests))
        running: list[Sequence] = []
        self.policy.start(requests, verification_budget)

        try:
            while waiting or running:
                if waiting and len(running) < batch_size:
                    request_index, request = waiting.popleft()
                    new_sequence = self._make_sequence(request_index, request, batch_cache)
                    running.append(new_sequence)
                    self._prefill(new_sequence)
                    updated = [new_sequence]
                else:
                    self._round(running)
                    updated = list(running)

                for sequence in updated:
                    if sequence.finish_reason:
                        running.remove(sequence)
                        sequence.release()
                yield from updated
        finally:
            # Sequences are left only if the caller closed the generator, or after an error.
            for sequence in running:
                sequence.release()

    def _round(self, sequences: list[Sequence]) -> None:
        """Drafts, verifies and appends at least one token to every sequence."""
        start_time = self.clock()

        drafts = self.policy.draft(sequences)
        outputs = self._forward_drafts(sequences, drafts)
        results = self.rejection_sampler(sequences, drafts, [output.logits[0] for output in outputs])
        self.policy.record_results(results)

        for sequence, draft, output, result in zip(sequences, drafts, outputs, results, strict=True):
            sequence.advance(result, self._hidden_states_along(result.path, output), draft.confidences)

        seconds = self.clock() - start_time
        for sequence in sequences:
            sequence.record_round_time(seconds, batch_size=len(sequences))

    def _forward_drafts(self, sequences: list[Sequence], drafts: list[Draft]) -> list[ModelOutput]:
        """Runs the target once over every node of every draft, which also adds all the nodes to the KV cache."""
        inputs = [
            StepInput(draft.tokens, sequence.kv_cache, draft.tree_mask)
            for sequence, draft in zip(sequences, drafts, strict=True)
        ]
        return forward_sequences(self.target, inputs, self.aux_layer_ids)

    def _hidden_states_along(self, path: list[int], output: ModelOutput) -> HiddenStates:
        """Selects the hidden states of a draft's root and accepted nodes, each [len(path), width]."""
        return {layer_id: states[0, self.target.tensor(path)] for layer_id, states in output.hidden_states.items()}

    def _make_sequence(self, request_index: int, request: Request, batch_cache: PackedCache | None) -> Sequence:
        """Makes a request's sequence. In a batch, it gets a part of the batch's KV cache, and forks of the drafters."""
        kv_cache: SequenceCache
        if batch_cache is None:
            kv_cache = self._single_sequence_cache
            proposers = self.policy.proposers
        else:
            kv_cache = PackedCacheView(batch_cache)
            proposers = [proposer.fork(kv_cache) for proposer in self.policy.proposers]

        return Sequence(
            request_index=request_index,
            request=request,
            max_length=min(len(request.prompt) + request.max_new_tokens, self.target.context_length),
            sampler=Sampler(request.sampling, self.target.device, request.seed),
            kv_cache=kv_cache,
            drafter_states=[DrafterState(proposer) for proposer in proposers],
        )

    def _prefill(self, sequence: Sequence) -> None:
        """Runs the target over the prompt, generates the first token, and starts every drafter."""
        start_time = self.now()
        prompt = sequence.request.prompt
        output = prefill(self.target, prompt, sequence.kv_cache, self.aux_layer_ids, LAST_POSITION)

        # Verifying a draft with no drafted tokens samples just the bonus token.
        empty_draft = Draft.chain(self.target.tensor(prompt[-1:]))
        (result,) = self.rejection_sampler([sequence], [empty_draft], [output.logits[0]])
        sequence.append_tokens(result.tokens)

        for drafter_state in sequence.drafter_states:
            drafter_state.start(prompt, output.hidden_states, sequence.sampler)
        sequence.prefill_seconds = self.now() - start_time

    def now(self) -> float:
        """Reads the clock, after waiting for the device to finish its queued work."""
        self.target.wait()
        return self.clock()


def _require_tree_support(target: ModelRunner, proposers: list[Proposer], shape: DraftShape) -> None:
    require(proposers and proposers[0].drafts_trees, f"This drafter drafts only chains, not {shape}.")
    require(
        target.tree_unsupported_reason is None,
        f"{target.source.name} cannot verify {shape}: {target.tree_unsupported_reason}. Use a chain.",
    )


def _make_policy(
    target: ModelRunner, proposers: list[Proposer], shape: DraftShape, costs: CostModel | None
) -> DraftPolicy:
    if not shape.is_adaptive:
        return FixedDraftPolicy(target, proposers, shape)

    # The adaptive policy runs lookup itself, alongside the drafter that it chooses.
    model_proposers = [proposer for proposer in proposers if not isinstance(proposer, LookupProposer)]
    use_lookup = shape.adds_lookup or len(model_proposers) < len(proposers)
    if costs is None:
        costs = load_costs(target, model_proposers)
    return AdaptiveDraftPolicy(target, model_proposers, costs, use_lookup)
