"""The part of evaluate that looks closely at one drafter: the audit, a round's time, and sample answers."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from specalign.decoding.loop import Decoder
from specalign.decoding.shapes import DraftShape
from specalign.evaluation.audit import AuditSamples, draw_samples, run_audit, stock_reference
from specalign.evaluation.comparison import Candidate, Workload
from specalign.evaluation.profiling import profile, sample
from specalign.target.loading import load_weights
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_NUM_SAMPLES = 3


def inspect_drafter(run: Run, candidate: Candidate, shape: DraftShape, workload: Workload) -> dict[str, Any]:
    """Fields of the report. Afterwards the run's target is unloaded, to make room for the unmodified one."""
    log.info("evaluate: auditing %s as %s against transformers.", candidate.name, shape)
    placement, audit = run.placement, None
    with run.target.independent_passes():
        evidence, fields = _decode(run, candidate, shape, workload) if run.process_group.is_main else (None, {})
        if evidence and placement.sharded_over:
            # No rank can hold a second copy. The layers of a sharded target are transformers' own.
            reference = "the sharded target, run with no cache"
            audit = {"reference": reference} | run_audit(evidence, partial(_own_logits, run), placement.dtype)
    run.unload_target()
    identity = {"name": candidate.name, "method": candidate.method, "step": candidate.step, "draft_shape": str(shape)}
    return run.process_group.on_main(
        lambda: fields | {"audit": identity | (audit or _judge_by_transformers(run, evidence))}
    )


def _judge_by_transformers(run: Run, evidence: AuditSamples | None) -> dict[str, Any]:
    assert evidence is not None  # rank 0 has it
    device, dtype = run.placement.device, run.placement.dtype
    reference = stock_reference(load_weights(run.source, device, dtype))
    return {"reference": "the unmodified transformers model"} | run_audit(evidence, reference, dtype)


def _own_logits(run: Run, text: list[int], count: int) -> Tensor:
    return run.target(run.target.tensor(text)[None], logits_at=slice(-count, None)).logits[0]


def _decode(
    run: Run, candidate: Candidate, shape: DraftShape, workload: Workload
) -> tuple[AuditSamples, dict[str, Any]]:
    settings, decoder = run.config.eval, Decoder(run.target, candidate.load(run.target), shape)
    prompts, greedy = workload.prompts[: settings.audit_prompts], replace(workload.sampling, temperature=0.0)
    outputs, milliseconds = profile(decoder, prompts, workload.max_new_tokens, greedy, workload.stop_ids)
    sampling = replace(greedy, temperature=1.0) if workload.sampling.is_greedy else workload.sampling
    sampled = draw_samples(decoder, prompts, settings.audit_tokens, sampling, workload.stop_ids, workload.seed)
    pairs = list(zip(prompts, outputs, strict=True))
    return AuditSamples([(prompt, output.token_ids) for prompt, output in pairs], sampled, sampling), {
        "round_milliseconds": milliseconds if workload.is_timed else None,
        "samples": [sample(run.source.tokenizer, *pair) for pair in pairs[:_NUM_SAMPLES]],
    }
