"""Takes the measurements of random_weights.py, one for each row of its table. No GPU has run this yet."""

import copy
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from benchmarking import count_weights_per_pass, measure_bandwidth, time_call
from fused_kernels import KernelCase, make_cases
from random_models import (
    MODEL_SIZES,
    make_random_model,
    make_trainer,
    make_untrained_drafter,
    random_examples,
    random_prompts,
    save_and_load,
)
from torch import Tensor
from torch._dynamo.utils import counters

from specalign.data.hidden_state_source import ModelHiddenStates
from specalign.data.layout import BatchLayout
from specalign.decoding.generate import generate_plain
from specalign.decoding.loop import Decoder
from specalign.decoding.policies.cost_measurement import measure_draft_cost, measure_target_cost
from specalign.decoding.policies.cost_model import CostModel
from specalign.decoding.proposer import Proposer
from specalign.decoding.request import Request, RequestOutput
from specalign.decoding.sampling import SamplingParams
from specalign.decoding.shapes import DraftShape
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.drafters.methods.eagle.model import Eagle3
from specalign.kernels.attention import attention_reference
from specalign.kernels.attention_inputs import Attention, AttentionOptions
from specalign.kernels.attention_triton import attention_fused
from specalign.kernels.graphs import Graphs, choose_capture
from specalign.target.cache import round_capacity
from specalign.target.hidden_states import HiddenStates
from specalign.target.runner import ModelRunner
from specalign.target.sizes import count_weights
from specalign.target.step import Slots, chain_step
from specalign.training.schedule import Schedule

EAGLE_CHAIN = DraftShape.chain(4)

# The goals.
_BANDWIDTH_SHARE = 0.8  # that a plain step of one sequence reaches
_PLAIN_STEPS_PER_ROUND = 1.3  # for one sequence with `EAGLE_CHAIN`
_GENERATE_TOKENS_PER_SECOND = 10_000
_TRAINING_TOKENS_PER_SECOND = 32_000

_MAX_TIMED_ATTEMPTS = 3
_TRAINING_DEPTHS = 5
_TRAINING_WARM_UP_STEPS = 2
_ATTENTION_LAYERS = 4  # each with keys of its own, so that they are read from memory, and not from the L2 cache
_ATTENTION_TOLERANCE = 0.04

Output = TypeVar("Output")


@dataclass(frozen=True)
class Scale:
    """Holds the amount of work in each row."""

    prompt_length: int
    long_context: int
    draft_vocab_size: int
    generate_batch_size: int  # twice as many prompts are answered, so that every slot is refilled
    answer_length: int  # the mean, in `generate` and in training
    training_batch_size: int
    loss_tokens: int  # in the fused loss's chunk
    matmul_size: int
    repeats: int  # of a kernel, or of a training step


FULL_SCALE = Scale(
    prompt_length=128,
    long_context=30_000,
    draft_vocab_size=32_000,
    generate_batch_size=256,
    answer_length=572,
    training_batch_size=8,
    loss_tokens=256,
    matmul_size=8192,
    repeats=20,
)
TINY_SCALE = Scale(
    prompt_length=8,
    long_context=200,
    draft_vocab_size=100,
    generate_batch_size=4,
    answer_length=12,
    training_batch_size=2,
    loss_tokens=6,
    matmul_size=128,
    repeats=1,
)


@dataclass(frozen=True)
class Measurement:
    """Holds one row's figures, which are all in `unit`."""

    value: float
    unit: str
    limit: float | None = None  # what the measured bandwidth and FLOP/s allow
    goal: float | None = None
    note: str = ""

    @property
    def meets_goal(self) -> bool:
        assert self.goal is not None
        is_rate = self.unit.endswith("/s")
        return self.value >= self.goal if is_rate else self.value <= self.goal


class ResidentHiddenStates(ModelHiddenStates):
    """Gives every batch the first one's hidden states, so that a step's time has no pass of the target and no disk."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self._states: HiddenStates = {}

    def read(self, layout: BatchLayout, layer_ids: Sequence[int]) -> HiddenStates:
        if not self._states:
            self._states = super().read(layout, layer_ids)
        return dict(self._states)


def after_warm_up(function: Callable[[], Output]) -> Output:
    """Calls `function` once to warm up, and then until a call has captured no graph and compiled no layer.

    Every call must do the same work. The warm-up has then also compiled each Triton kernel that the others use.
    """
    function()
    for _ in range(_MAX_TIMED_ATTEMPTS):
        count_before = _count_captures_and_compilations()
        output = function()
        if _count_captures_and_compilations() == count_before:
            return output
    raise RuntimeError("every timed run captured a graph or compiled a layer")


def _count_captures_and_compilations() -> int:
    return Graphs.num_captures + counters["stats"]["unique_graphs"]


class Bench:
    """Measures the rows. What they share is built on first use, so that a failure spoils only those that need it."""

    def __init__(
        self, folder: Path, device: str, target_size: str, draft_size: str, layer_kernel: str, max_new_tokens: int
    ) -> None:
        self.device = torch.device(device)
        self.scale = TINY_SCALE if target_size == "tiny" else FULL_SCALE
        self.kernel_path: dict[str, str] | None = None  # of the first plain decoder, after it has run

        self._folder = folder
        self._target_size = target_size
        self._draft_size = draft_size
        self._size = MODEL_SIZES[target_size]
        self._layer_kernel = layer_kernel
        self._max_new_tokens = max_new_tokens
        self._plain_milliseconds: dict[int, float] = {}  # with a short context and graphs, by batch size

    # What the rows share.

    @functools.cached_property
    def target(self) -> ModelRunner:
        return make_random_model(self._folder, self._target_size, str(self.device), self._layer_kernel)

    @functools.cached_property
    def bytes_per_second(self) -> float:
        return max(measure_bandwidth(self.device) for _ in range(self.scale.repeats))

    @functools.cached_property
    def flops(self) -> float:
        size = self.scale.matmul_size
        matrix = torch.randn(size, size, device=self.device, dtype=self._dtype)
        multiply = partial(torch.matmul, matrix, matrix.T)
        multiply()
        return 2 * size**3 / min(time_call(multiply, self.device) for _ in range(self.scale.repeats))

    @functools.cached_property
    def _eagle(self) -> Proposer:
        return save_and_load("eagle", self._make_eagle_module(), self.target, self._folder / "eagle")

    @functools.cached_property
    def _eagle_costs(self) -> CostModel:
        """The adaptive policy's timings. They are not stored, since random weights should leave no file behind."""
        return CostModel(measure_target_cost(self.target), [measure_draft_cost(self.target, self._eagle)])

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def _make_eagle_module(self) -> Eagle3:
        """Builds EAGLE-3 at the paper's size, where its decoder layer is as wide as the target's."""
        module = make_untrained_drafter(
            "eagle",
            self.target,
            vocab_size=self.scale.draft_vocab_size,
            mlp_width=self._size.intermediate_size,
            grouped_attention=True,
            init="random",
            unroll_steps=_TRAINING_DEPTHS,
        )
        assert isinstance(module, Eagle3)
        return module

    def release_caches(self) -> None:
        """Frees the KV caches, so that the next row's are only as large as it needs."""
        for name in ("target", "_eagle"):
            if name in vars(self):
                vars(self)[name].cache.release()

    # The limits.

    @property
    def _eagle_layer_weights(self) -> int:
        """Counts a layer of the target, and the query, key and value weights that EAGLE-3's doubled input adds."""
        size = self._size
        extra_outputs = (size.num_attention_heads + 2 * size.num_key_value_heads) * size.head_size
        return count_weights(self.target.source).layers // size.num_hidden_layers + extra_outputs * size.hidden_size

    @property
    def _draft_head_weights(self) -> int:
        return self.scale.draft_vocab_size * self._size.hidden_size

    @property
    def _layer_bytes_per_entry(self) -> int:
        """The size of one token's key and value in one of the target's layers."""
        return 2 * self._size.num_key_value_heads * self._size.head_size * self._dtype.itemsize

    def _pass_seconds(self, num_weights: int, num_tokens: int, num_cached_tokens: float = 0) -> float:
        """Returns the least time of a pass: that of its reads or of its matrix products, whichever is longer."""
        cache_bytes = num_cached_tokens * self._size.num_hidden_layers * self._layer_bytes_per_entry
        num_bytes = num_weights * self._dtype.itemsize + cache_bytes
        return max(num_bytes / self.bytes_per_second, 2 * num_weights * num_tokens / self.flops)

    def bandwidth(self) -> Measurement:
        return Measurement(self.bytes_per_second / 1e9, "GB/s")

    def matmul_speed(self) -> Measurement:
        return Measurement(self.flops / 1e12, "TFLOP/s")

    # Decoding.

    def plain_step(self, batch_size: int, context: int | None = None, has_graphs: bool = True) -> Measurement:
        decoder = Decoder(self._runner(has_graphs))
        measurement = self._time_round(decoder, batch_size, context or self.scale.prompt_length)
        if not has_graphs:
            return measurement

        self.kernel_path = self.kernel_path or decoder.kernel_path
        if context is None:
            self._plain_milliseconds[batch_size] = measurement.value
        if batch_size > 1:
            return measurement
        assert measurement.limit is not None
        return replace(measurement, goal=measurement.limit / _BANDWIDTH_SHARE)

    def eagle_round(self, shape: DraftShape, batch_size: int, has_graphs: bool = True) -> Measurement:
        costs = self._eagle_costs if shape.is_adaptive else None
        decoder = Decoder(self._runner(has_graphs), self._eagle, shape, costs=costs)
        draft_weights = self._eagle_layer_weights + self._draft_head_weights
        measurement = self._time_round(decoder, batch_size, self.scale.prompt_length, draft_weights)

        if has_graphs and shape == EAGLE_CHAIN and batch_size == 1 and 1 in self._plain_milliseconds:
            return replace(measurement, goal=_PLAIN_STEPS_PER_ROUND * self._plain_milliseconds[1])
        return measurement

    def draft_model_round(self, shape: DraftShape) -> Measurement:
        draft_model = make_random_model(self._folder, self._draft_size, str(self.device), self._layer_kernel, seed=1)
        decoder = Decoder(self.target, DraftModelProposer(draft_model), shape)
        draft_weights = count_weights_per_pass(draft_model)
        return self._time_round(decoder, batch_size=1, context=self.scale.prompt_length, draft_weights=draft_weights)

    def _runner(self, has_graphs: bool) -> ModelRunner:
        """Returns the target, or a runner of the same compiled layers that captures nothing."""
        if has_graphs:
            return self.target

        _ = self.target.capture  # compiles the layers
        runner = copy.copy(self.target)
        runner.capture = None
        return runner

    def _time_round(self, decoder: Decoder, batch_size: int, context: int, draft_weights: int = 0) -> Measurement:
        """Times the rounds of one batch, without its prefill. A level of a draft reads `draft_weights`."""
        prompts = random_prompts(self.target, [context] * batch_size)
        requests = [Request(prompt, self._max_new_tokens, SamplingParams()) for prompt in prompts]

        def decode() -> list[RequestOutput]:
            decoder.policy.reset()  # so that the adaptive policy repeats its choices, whose graphs exist
            return decoder.decode_all(requests, batch_size)

        # Every sequence records the whole time of each round that it was in.
        output = min(after_warm_up(decode), key=lambda output: len(output.rounds))

        shape = decoder.shape
        notes = []
        if shape.is_adaptive:
            # Its rounds differ from each other, so they have no typical time and no single limit.
            milliseconds = 1e3 * statistics.mean(output.round_seconds)
            limit = None
            notes.append(f"drafted in {output.rounds_by_drafter.get(0, 0)} of {len(output.rounds)} rounds")
        else:
            # The median leaves out the shorter drafts at the end of an answer.
            milliseconds = 1e3 * statistics.median(output.round_seconds)
            target_seconds = self._pass_seconds(
                count_weights_per_pass(self.target),
                num_tokens=batch_size * (1 + shape.num_nodes),
                num_cached_tokens=batch_size * (context + self._max_new_tokens / 2),
            )
            limit = 1e3 * (target_seconds + shape.depth * self._pass_seconds(draft_weights, num_tokens=batch_size))

        if draft_weights and batch_size in self._plain_milliseconds:
            notes.append(f"{milliseconds / self._plain_milliseconds[batch_size]:.2f} plain steps")
        _require_graphs_to_have_worked(decoder)
        return Measurement(milliseconds, "ms", limit, note="; ".join(notes))

    def generate(self) -> Measurement:
        """Times all of `generate_plain`: the prefills, the refills, and the end, where the batch empties."""
        scale = self.scale
        num_requests = 2 * scale.generate_batch_size
        generator = np.random.default_rng(0)
        prompt_lengths = (scale.prompt_length * generator.uniform(0.5, 1.5, num_requests)).astype(int).tolist()
        answer_lengths = (scale.answer_length * generator.uniform(0.85, 1.15, num_requests)).astype(int).tolist()
        prompts = random_prompts(self.target, prompt_lengths)
        requests = [
            Request(prompt, length, SamplingParams()) for prompt, length in zip(prompts, answer_lengths, strict=True)
        ]
        decoder = Decoder(self.target)

        def answer_all() -> None:
            list(generate_plain(self.target, requests, scale.generate_batch_size, decoder=decoder))

        seconds = after_warm_up(partial(time_call, answer_all, self.device))
        _require_graphs_to_have_worked(decoder)

        # At the limit, the batch is always full, and the prefills take only the time of their matrix products.
        num_tokens = sum(answer_lengths)
        contexts = [len(request.prompt) + request.max_new_tokens / 2 for request in requests]
        step_seconds = self._pass_seconds(
            count_weights_per_pass(self.target),
            num_tokens=scale.generate_batch_size,
            num_cached_tokens=scale.generate_batch_size * float(np.average(contexts, weights=answer_lengths)),
        )
        prefill_seconds = self._pass_seconds(count_weights(self.target.source).layers, sum(prompt_lengths))
        limit = num_tokens / (prefill_seconds + step_seconds * num_tokens / scale.generate_batch_size)

        note = f"{num_requests} greedy answers, prefills and refills included"
        return Measurement(num_tokens / seconds, "tokens/s", limit, _GENERATE_TOKENS_PER_SECOND, note)

    # Training.

    def training_step(self, runs_target: bool) -> Measurement:
        """Times whole steps of `Trainer`, with the loss over the whole draft vocabulary, in answer tokens a second."""
        scale = self.scale
        module = self._make_eagle_module()
        examples = random_examples(self.target, scale.training_batch_size, scale.prompt_length, scale.answer_length)
        trainer = make_trainer(
            "eagle",
            module,
            self.target,
            source=ModelHiddenStates(self.target) if runs_target else ResidentHiddenStates(self.target),
            batch_size=len(examples),
            max_steps=_TRAINING_WARM_UP_STEPS + scale.repeats,
            learning_rate=1e-5,
            loss_vocab_size=None,
        )

        # Every step has the same shapes, so the first ones compile all the kernels.
        schedule = Schedule(trainer.settings, module.settings, num_rows=len(examples), seed=0)
        run_step = partial(next, trainer.steps(examples, schedule))
        step_seconds = [time_call(run_step, self.device) for _ in range(schedule.num_steps)]
        if trainer.progress.skipped_steps:
            raise RuntimeError(f"{trainer.progress.skipped_steps} steps had a loss or gradient that was not finite")

        num_labels = len(examples) * scale.answer_length
        speed = num_labels / statistics.median(step_seconds[_TRAINING_WARM_UP_STEPS:])
        limit = self.flops / self._training_operations_per_label(runs_target)
        goal = None if runs_target else _TRAINING_TOKENS_PER_SECOND
        note = f"{len(examples)} answers of {scale.answer_length} tokens, {_TRAINING_DEPTHS} depths"
        return Measurement(speed, "tokens/s", limit, goal, note)

    def _training_operations_per_label(self, runs_target: bool) -> float:
        """Counts 6 FLOPs for a trained weight, 4 for one of the frozen draft head, and 2 for one of the target's."""
        drafter = _TRAINING_DEPTHS * (6 * self._eagle_layer_weights + 4 * self._draft_head_weights)
        teacher = 2 * self._draft_head_weights
        if not runs_target:
            return drafter + teacher

        tokens_per_label = 1 + self.scale.prompt_length / self.scale.answer_length
        return drafter + teacher + 2 * count_weights(self.target.source).layers * tokens_per_label

    # Kernels.

    @torch.inference_mode()
    def attention(self, batch_size: int, num_queries: int, context: int) -> Measurement:
        """Times one layer's attention inside a graph, as a round runs it, and checks it against the reference."""
        size = self._size
        random = partial(torch.randn, device=self.device, dtype=self._dtype)
        cache_shape = (batch_size, size.num_key_value_heads, round_capacity(context + num_queries), size.head_size)
        layers = [(random(cache_shape), random(cache_shape)) for _ in range(_ATTENTION_LAYERS)]
        queries = random(batch_size, num_queries, size.num_attention_heads, size.head_size)
        slots = Slots(torch.arange(batch_size, device=self.device))
        lengths = torch.full((batch_size,), context, device=self.device)
        options = AttentionOptions(scale=size.head_size**-0.5)

        def attend_in_every_layer(attention: Attention) -> tuple[Tensor, ...]:
            layout = chain_step(slots, lengths, num_queries).layout
            # The layers are repeated, so that launching the graph is a small part of its time.
            return tuple(
                attention(queries, keys, values, layout, options) for keys, values in layers * self.scale.repeats
            )

        capture = choose_capture(self.device)
        expected, replay_reference = capture(partial(attend_in_every_layer, attention_reference))
        actual, replay_fused = capture(partial(attend_in_every_layer, attention_fused))

        # Over a long context the outputs are all small, so the error is relative to the largest.
        error = float((actual[0] - expected[0]).abs().max() / expected[0].abs().max())
        if not error <= _ATTENTION_TOLERANCE:
            raise RuntimeError(f"the kernel differs from its reference by {error:.1%} of the largest output")

        num_bytes = batch_size * (context + num_queries) * self._layer_bytes_per_entry
        return self._time_kernel(KernelCase(replay_reference, replay_fused, num_bytes), calls_per_run=len(actual))

    def fused_kernel(self, name: str) -> Measurement:
        """Times a case of fused_kernels.py."""
        return self._time_kernel(make_cases(self.scale.loss_tokens, self._size.vocab_size, self.device)[name])

    def _time_kernel(self, case: KernelCase, calls_per_run: int = 1) -> Measurement:
        reference_seconds, fused_seconds = case.time(self.device, self.scale.repeats)
        return Measurement(
            value=1e6 * fused_seconds / calls_per_run,
            unit="us",
            limit=1e6 * case.num_bytes / self.bytes_per_second,
            note=f"the reference takes {reference_seconds / fused_seconds:.1f} times as long",
        )


def _require_graphs_to_have_worked(decoder: Decoder) -> None:
    """Raises if the decoder fell back to eager rounds, whose time would otherwise be reported as that of a graph."""
    if decoder.graphs.failure:
        raise RuntimeError(decoder.graphs.failure)
