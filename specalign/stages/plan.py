"""stage=plan: says what a run will need, and what to change if it will not fit. Every figure is an estimate."""

import copy
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from specalign.config.schema import Config
from specalign.data.prompts import Prompt, encode_prompts, open_read_log, stream_conversations
from specalign.data.splits import TRAIN, num_held_out
from specalign.drafters.registry import get_method
from specalign.planning.estimates import Drafter, Estimate, Hardware, Volume
from specalign.stages.generate import Generate
from specalign.stages.train import Train
from specalign.target.loading import Placement, stored_dtype
from specalign.target.sizes import count_weights, device_bytes
from specalign.utils.errors import require
from specalign.utils.files import free_bytes, nearest_existing
from specalign.workspace.run import Run

_NUM_SAMPLED = 2000
_USABLE = 0.9  # of a device's memory; the allocator wastes some


def _gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def _estimate(run: Run, volume: Volume, names: dict[str, str]) -> Estimate:
    drafters, draft = [], run.draft_recipe.outline
    for name, kind in names.items():
        method, settings = get_method(kind), run.config.method(kind)
        models = run.source, draft if settings.needs_draft_model else None
        aux_layer_ids = method.prepare(settings, *models)
        drafters.append(Drafter(name, kind, method.estimate_memory(settings, *models), aux_layer_ids))
    return Estimate(run.config, run.source, volume, drafters, draft)


def _volume(run: Run, sample: Sequence[Prompt], num_rows: int) -> Volume:
    data, lengths = run.config.data, [len(prompt.token_ids) for prompt in sample]
    num_train_rows = max(1, num_rows - 2 * num_held_out(num_rows, data.held_out_fraction, data.max_held_out))
    mean = statistics.fmean(lengths)
    cap = min(run.config.generate.max_new_tokens, run.context_length - int(mean))
    answer = round(statistics.fmean(len(prompt.answer_ids or ()) or cap for prompt in sample))
    return Volume(num_rows, num_train_rows, mean, max(lengths), answer)


def _read_volume(run: Run) -> Volume:
    data = run.config.data
    read_log = open_read_log(data.reading)
    conversations = stream_conversations(data.reading, read_log)
    sample = list(itertools.islice(conversations, _NUM_SAMPLED))
    num_rows = len(sample) + sum(1 for _ in conversations)
    return _volume(run, encode_prompts(sample, run.encoder(data.thinking), read_log), num_rows)


def _hardware(run: Run) -> Hardware:
    plan, target = run.config.plan, run.config.target
    if plan.gpus:
        dtype = (
            stored_dtype(run.source)
            if target.dtype == "auto"
            else Placement.choose(run.source, "cpu", target.dtype).dtype
        )
        return Hardware("cuda", plan.gpus, plan.gpu_memory_gb * 1e9, dtype, packs_bf16=False)
    placement = Placement.choose(run.source, target.device, target.dtype, target.linear_kernel)
    packs_bf16 = placement.linear.name == "native" and stored_dtype(run.source) == torch.bfloat16
    memory = device_bytes(placement.device, run.process_group.local_size)
    return Hardware(
        placement.device.type, run.process_group.size, memory, placement.dtype, packs_bf16 and not run.source.adapter
    )


def print_plan(run: Run, names: dict[str, str]) -> None:
    estimate, hardware = _estimate(run, _read_volume(run), names), _hardware(run)
    volume, memory = estimate.volume, estimate.memory(hardware)
    devices = f"{hardware.num_ranks} x {'GPU' if hardware.kind == 'cuda' else 'CPU rank'} of {_gb(hardware.memory)}"
    spread = "sharded" if estimate.is_sharded(hardware) else "whole on each rank"
    lines = [
        f"Estimates for {devices}. Answers are taken to reach their cap of {volume.answer} tokens.",
        f"The target has {count_weights(run.source).total / 1e9:.2f} billion weights, and is {spread}.",
        "",
        "Tokens",
        _line("generate", f"{volume.num_rows * volume.answer:,}", f"for {volume.num_rows:,} prompts"),
    ]
    for drafter in estimate.drafters:
        schedule = estimate.schedule(drafter)
        num_rows = schedule.num_epochs * volume.num_train_rows
        lines.append(_line(drafter.name, f"{num_rows * volume.answer:,.0f}", f"in {schedule.num_steps:,} steps"))
    lines += ["", "Memory of each rank", *(_line(stage, _gb(size)) for stage, size in memory.items())]
    lines += [_line("peak", _gb(max(memory.values()))), "", "Disk, without the models"]
    print("\n".join([*lines, *_disk_lines(run, estimate, hardware), "", *_advice(run, estimate, hardware)]))


def _line(label: str, value: str, note: str = "") -> str:
    return f"  {label:<16}{value:>16}  {note}".rstrip()


def _disk_lines(run: Run, estimate: Estimate, hardware: Hardware) -> list[str]:
    wanted, disk = estimate.all_hidden_states(hardware.dtype), estimate.drafters_disk(with_exports=True)
    cached = 0.0 if run.config.generate.server.url else min(wanted, run.config.corpus.feature_cache_gb * 1e9)
    derived = run.draft_recipe.disk_bytes
    inputs = estimate.corpus_disk() + cached + derived
    return [
        _line("corpus", _gb(estimate.corpus_disk())),
        _line("hidden states", _gb(cached), f"of {_gb(wanted)}; the rest are recomputed" if cached < wanted else ""),
        *([_line("derived draft", _gb(derived))] if derived else []),
        _line("checkpoints", _gb(estimate.drafters_disk(with_exports=False).final)),
        _line("exports", _gb(sum(map(estimate.export_disk, estimate.drafters)))),
        _line("total", _gb(inputs + disk.final), f"and up to {_gb(inputs + disk.peak)} while it trains"),
        _line("free", _gb(free_bytes(run.folder))),
    ]


def _advice(run: Run, estimate: Estimate, hardware: Hardware) -> list[str]:
    lines = []
    if hardware.num_ranks > 1 and estimate.drafters and run.config.train.strategy == "single":
        lines.append("Training on several ranks needs train.strategy=zero2 or zero3.")
    changes = _changes_that_fit(estimate, hardware)
    if changes is None:
        lines.append("It will not fit in memory. Use more or larger GPUs, a quantised target, or shorter rows.")
    elif changes:
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        lines.append(f"It will not fit in memory as it is. It should with: {settings}")
    shortage = _disk_shortage(run, estimate.corpus_disk(), estimate.drafters_disk(with_exports=True).peak)
    return [*lines, *filter(None, [shortage])] or ["It should fit."]


def _remedies(config: Config, stage: str) -> Iterator[dict[str, Any]]:
    """For the stage that needs most, cheapest first. No remedy changes what the run computes."""
    if stage == "generate" and config.generate.batch_size > 1:
        yield {"generate.batch_size": config.generate.batch_size // 2}
    if stage == "evaluate":
        yield {"eval.max_loaded": 1}
    yield {"train.batch_size": 1, "train.accumulation_steps": config.train.rows_per_step}
    yield {"train.gradient_checkpointing": True}
    yield {"train.loss_chunk_size": min(config.train.loss_chunk_size, 64)}
    yield {"train.strategy": "zero2", "train.offload_optimizer": True}
    yield {"target.shard": True}


def _changes_that_fit(estimate: Estimate, hardware: Hardware) -> dict[str, Any] | None:
    changes: dict[str, Any] = {}
    while max((memory := estimate.memory(hardware)).values()) > _USABLE * hardware.memory:
        stage = max(memory, key=memory.__getitem__)
        for remedy in _remedies(estimate.config, stage):
            config = copy.deepcopy(estimate.config)
            for key, value in remedy.items():
                setattr(getattr(config, key.partition(".")[0]), key.partition(".")[2], value)
            if replace(estimate, config=config).memory(hardware)[stage] < memory[stage]:
                estimate, changes = replace(estimate, config=config), changes | remedy
                break
        else:
            return None
    return changes


def _disk_shortage(run: Run, for_corpus: float, for_drafters: float) -> str | None:
    needs = [(run.corpus_folder, for_corpus), (run.folder, for_drafters)]
    if len({nearest_existing(folder).stat().st_dev for folder, _ in needs}) == 1:
        needs = [(run.folder, for_corpus + for_drafters)]
    for folder, size in needs:
        if size > free_bytes(folder):
            return (
                f"The run needs up to {_gb(size)} of disk in {folder}, and {_gb(free_bytes(folder))} are free. "
                "Free some space, choose another run_dir, or lower train.keep_checkpoints or data.max_rows."
            )
    return None


def require_disk(run: Run, generate: Generate | None, trainings: Sequence[Train]) -> float:
    """Returns the bytes that the command may yet write, without the feature cache, which shrinks to fit."""
    unfinished = [training for training in trainings if training.is_needed]
    if generate and generate.is_needed:
        volume = _volume(run, generate.prompts, len(generate.prompts))
    elif unfinished and (corpus := run.corpus):
        num_rows = corpus.manifest.splits[TRAIN].rows
        volume = Volume(num_rows, num_rows, 0, 0, 0)
    else:
        return 0.0
    estimate = _estimate(run, volume, {training.name: training.method.name for training in unfinished})
    files = [file for training in unfinished for stored in training.current for file in stored.folder.rglob("*")]
    written = sum(file.stat().st_size for file in files)
    for_drafters = estimate.drafters_disk(run.config.stage in ("all", "export")).peak - written
    shortage = _disk_shortage(run, estimate.corpus_disk(), for_drafters)
    require(not shortage, str(shortage))
    return estimate.corpus_disk() + for_drafters
