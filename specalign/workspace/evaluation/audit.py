"""Audits one drafter of a run, and swaps the run's target for the unmodified one to do so."""

import logging
from dataclasses import dataclass

from specalign.decoding.shapes import DraftShape
from specalign.evaluation.audit import Audit, run_audit, sharded_reference, transformers_reference
from specalign.evaluation.inspection import Inspection, inspect_candidate
from specalign.evaluation.workload import Candidate, Workload
from specalign.target.weights import load_weights
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditedInspection:
    """The answers that were decoded with one drafter, and their audit."""

    inspection: Inspection
    audit: Audit


def audit_candidate(run: Run, candidate: Candidate, shape: DraftShape, workload: Workload) -> AuditedInspection:
    """Decodes and audits on rank 0, and returns the outcome on every rank. The run's target is left unloaded."""
    log.info("evaluate: auditing %s as %s against transformers.", candidate.name, shape)
    settings = run.config.eval
    placement = run.placement
    audited = workload.setup(candidate.drafter_id, shape)

    inspection = None
    audit = None
    with run.target.independent_passes():
        if run.process_group.is_main:
            inspection = inspect_candidate(
                run.target,
                candidate,
                shape,
                workload,
                num_prompts=settings.audit_prompts,
                num_sampled_tokens=settings.audit_tokens,
            )
            if placement.sharded_over:
                audit = run_audit(audited, inspection.audit_samples, sharded_reference(run.target), placement.dtype)

    run.unload_target()  # to make room for the unmodified one

    def finish_audit() -> AuditedInspection:
        assert inspection is not None  # this runs on rank 0
        if audit:
            return AuditedInspection(inspection, audit)
        reference = transformers_reference(load_weights(run.source, placement.device, placement.dtype))
        return AuditedInspection(inspection, run_audit(audited, inspection.audit_samples, reference, placement.dtype))

    return run.process_group.on_main(finish_audit)
