"""Writes the text that `stage=plan` prints: tokens, time, memory, disk, and then whether the run fits."""

import torch

from specalign.planning.disk import (
    OutputFolders,
    corpus_bytes,
    drafters_disk_use,
    export_bytes,
    format_gb,
    hidden_state_bytes,
    stored_state_bytes,
)
from specalign.planning.hardware import Hardware
from specalign.planning.memory import estimate_memory, is_sharded
from specalign.planning.plan_file import Plan
from specalign.planning.planned_run import PlannedRun
from specalign.planning.remedies import advise_on_memory
from specalign.planning.roofline import DISK_BYTES_PER_SECOND
from specalign.target.quantisation import is_dequantised
from specalign.target.sizes import count_weights, weight_bytes
from specalign.utils.durations import format_duration


def render_plan(
    plan: Plan, run: PlannedRun, hardware: Hardware, folders: OutputFolders, derived_draft_bytes: float
) -> str:
    """Returns the whole plan. `derived_draft_bytes` is the size of a draft model that the run derives, or 0."""
    sections = [
        _heading(run, hardware),
        _token_lines(run),
        _time_lines(plan),
        _break_even_lines(plan, run),
        _hidden_state_lines(plan),
        _memory_lines(run, hardware),
        _disk_lines(run, hardware, folders, derived_draft_bytes),
        _verdict(run, hardware, folders),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _heading(run: PlannedRun, hardware: Hardware) -> list[str]:
    device = "CPU rank" if hardware.is_cpu else "GPU"
    devices = f"{hardware.num_ranks} x {device} of {format_gb(hardware.memory_bytes)}"
    billions = count_weights(run.target).total / 1e9
    layout = "sharded" if is_sharded(run, hardware) else "whole on each rank"
    if run.target.is_quantised and is_dequantised(run.target, torch.device(hardware.device_type)):
        layout += ", where transformers dequantises it"
    if run.config.target.runs_in_vllm:
        weights = format_gb(weight_bytes(run.target, hardware.dtype))
        layout = f"in vLLM, which needs {weights} and a KV cache besides the ranks' memory below"
    return [
        f"Estimates for {devices}. Sizes take answers to reach their cap of {run.corpus.answer_length} tokens.",
        f"The target has {billions:.2f} billion weights, and is {layout}.",
    ]


def _token_lines(run: PlannedRun) -> list[str]:
    corpus = run.corpus
    num_generated = corpus.num_examples * corpus.answer_length
    lines = ["Tokens", _table_line("generate", f"{num_generated:,}", f"for {corpus.num_examples:,} prompts")]

    for drafter in run.drafters:
        schedule = run.schedule(drafter)
        num_trained = schedule.num_epochs * schedule.num_rows * corpus.answer_length
        lines.append(_table_line(drafter.name, f"{num_trained:,.0f}", f"in {schedule.num_steps:,} steps"))
    return lines


def _time_lines(plan: Plan) -> list[str]:
    lines = [f"Time, {plan.basis}"]
    seconds = plan.seconds | {"in all": sum(plan.seconds.values())}
    gpu_hours = plan.gpu_hours | {"in all": sum(plan.gpu_hours.values())}
    for stage, value in seconds.items():
        remark = f"{gpu_hours[stage]:,.2f} GPU-hours" if gpu_hours[stage] else ""
        lines.append(_table_line(stage, format_duration(value), remark))
    return lines


def _break_even_lines(plan: Plan, run: PlannedRun) -> list[str]:
    title = f"Accepted length at which a chain of {run.config.eval.chain_length} breaks even, for one request"
    lines = [_table_line(name, f"{length:.2f}") for name, length in plan.break_even_accepted_length.items()]
    return [title, *lines] if lines else []


def _hidden_state_lines(plan: Plan) -> list[str]:
    prices = plan.hidden_states
    disk = (
        f"of writing and reading at an assumed {DISK_BYTES_PER_SECOND / 1e9:g} GB/s, and {format_gb(prices.all_bytes)}"
    )
    return [
        "Hidden states (corpus.feature_cache_gb)",
        _table_line("store all", format_duration(prices.store_seconds), disk),
        _table_line("recompute all", format_duration(prices.recompute_seconds), "of the target's passes, and no disk"),
    ]


def _memory_lines(run: PlannedRun, hardware: Hardware) -> list[str]:
    phases = estimate_memory(run, hardware)
    lines = ["Memory of each rank"]
    for phase in phases:
        label = phase.drafter or phase.phase.value
        lines.append(_table_line(label, format_gb(phase.peak_bytes)))

    peak = max(phase.peak_bytes for phase in phases)
    lines.append(_table_line("peak", format_gb(peak)))
    return lines


def _disk_lines(run: PlannedRun, hardware: Hardware, folders: OutputFolders, derived_draft_bytes: float) -> list[str]:
    corpus = corpus_bytes(run)
    hidden_states = hidden_state_bytes(run, hardware.dtype)
    cached = stored_state_bytes(run, hardware.dtype, folders)
    cache_remark = f"of {format_gb(hidden_states)}; the rest are recomputed" if cached < hidden_states else ""

    lines = [
        "Disk, without the models",
        _table_line("corpus", format_gb(corpus)),
        _table_line("hidden states", format_gb(cached), cache_remark),
    ]
    if derived_draft_bytes:
        lines.append(_table_line("derived draft", format_gb(derived_draft_bytes)))

    inputs = corpus + cached + derived_draft_bytes
    checkpoints = drafters_disk_use(run, with_exports=False)
    outputs = drafters_disk_use(run, with_exports=True)
    peak_remark = f"and up to {format_gb(inputs + outputs.peak)} while it trains"
    lines += [
        _table_line("checkpoints", format_gb(checkpoints.final)),
        _table_line("exports", format_gb(export_bytes(run))),
        _table_line("total", format_gb(inputs + outputs.final), peak_remark),
        _table_line("free", format_gb(folders.free_run_bytes())),
    ]
    return lines


def _verdict(run: PlannedRun, hardware: Hardware, folders: OutputFolders) -> list[str]:
    """Returns a line for each problem and its remedy, or one line that says there is none."""
    problems = []
    if hardware.num_ranks > 1 and run.drafters and run.config.train.strategy == "single":
        problems.append("Training on several ranks needs train.strategy=zero2 or zero3.")

    advice = advise_on_memory(run, hardware)
    if not advice.can_fit:
        problems.append("It will not fit in memory. Use more or larger GPUs, a quantised target, or shorter rows.")
    elif advice.changes:
        settings = " ".join(f"{key}={str(value).lower()}" for key, value in advice.changes.items())
        problems.append(f"It will not fit in memory as it is. It should with: {settings}")

    for_drafters = drafters_disk_use(run, with_exports=True).peak
    if shortage := folders.shortage_reason(for_corpus=corpus_bytes(run), for_drafters=for_drafters):
        problems.append(shortage)

    cut = []
    longest = run.corpus.max_prompt_length + run.corpus.answer_length
    if run.drafters and longest > run.config.train.max_length:
        cut = [f"Rows may have {longest:,} tokens, and train.max_length cuts them at {run.config.train.max_length:,}."]
    return [*cut, *(problems or ["It should fit."])]


def _table_line(label: str, value: str, remark: str = "") -> str:
    return f"  {label:<16}{value:>16}  {remark}".rstrip()
