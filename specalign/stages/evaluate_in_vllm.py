"""stage=evaluate under `target.engine=vllm`: starts vLLM plain and with each export, and reports its figures.

The servers run one after another, since each takes the GPUs. No decoder layer of the target is loaded here.
"""

import logging
from collections.abc import Sequence
from contextlib import closing

from specalign.data.splits import VALIDATION
from specalign.decoding.shapes import NO_DRAFT, DraftShape
from specalign.drafters.stored import StoredDrafter
from specalign.engines.base import Launch
from specalign.engines.support import Supported, support_in
from specalign.engines.vllm.engine import VllmEngine, speculative_flags
from specalign.engines.vllm.hidden_states import NUM_CHECKED_TEXTS, HiddenStateClient, check_hidden_states
from specalign.engines.vllm.scratch import ScratchFolder
from specalign.evaluation.audit import Audit, run_audit
from specalign.evaluation.in_vllm import ServerMeasurements, VllmWork, measure_server, vllm_reference
from specalign.evaluation.report.definitions import DEFINITIONS
from specalign.evaluation.report.recommendation import most_promising, recommend
from specalign.evaluation.report.refresh import Refresh, judge_refresh
from specalign.evaluation.report.schema import Conditions, Report
from specalign.evaluation.results import PLAIN_ID, DrafterId, Result, results_for
from specalign.export.folder import write_for_trial
from specalign.target.hidden_states import FINAL_LAYER_ID
from specalign.training.checkpoints import best_checkpoint
from specalign.workspace.evaluation.measurement import (
    dataset_name,
    make_workload,
    summarise_data,
    with_conclusions,
    with_serving,
)
from specalign.workspace.evaluation.prompts import EvalPrompts, find_new_traffic
from specalign.workspace.evaluation.reports import save_unaudited
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

# Without `eval.batch_sizes`, by the kind of device.
_DEFAULT_CONCURRENCIES = {"cuda": [4, 16, 64], "cpu": [4]}


def runnable_in_vllm(run: Run, drafters: dict[str, list[StoredDrafter]]) -> dict[str, list[StoredDrafter]]:
    """Leaves out the drafters that vLLM cannot be started with."""
    runnable = {}
    for name, checkpoints in drafters.items():
        support = support_in(checkpoints[-1].engine_support(run.source), VllmEngine.name, checkpoints[-1].method)
        if not isinstance(support, Supported):
            log.warning("%s is not measured, since vLLM cannot run it: %s.", name, support.reason)
        elif support.is_retired and not run.config.name:
            log.warning("%s is not measured. %s Give name=%s to try it anyway.", name, support.note, name)
        else:
            runnable[name] = checkpoints
    return runnable


def measure_in_vllm(
    run: Run, drafters: dict[str, list[StoredDrafter]], prompts: EvalPrompts, conditions: Conditions, inputs: str
) -> Report:
    """Measures the best checkpoint of each drafter, on rank 0. `inputs` is the digest to store in the report."""
    work = _plan_work(run, prompts, conditions.is_timed)
    with run.vllm.serving(flags=(), layer_ids=(), num_tokens=_longest_request(work)) as endpoint:
        plain = measure_server(endpoint, PLAIN_ID, NO_DRAFT, work)

    servers = [plain]
    for checkpoints in drafters.values():
        servers += _measure_drafter(run, best_checkpoint(checkpoints), work)

    results = [server.result(plain, work) for server in servers]
    validation_results = [server.validation_result(plain, work) for server in servers if server.validation]
    recommendation = recommend(validation_results, results)

    promising = most_promising(recommendation, results)
    audited = next(
        server
        for server in servers
        if promising.is_same_drafter(server.drafter) and promising.draft_shape == str(server.shape)
    )
    try:
        audit = _audit(run, audited, work)
    except Exception:
        save_unaudited(run, conditions, results, validation_results)
        raise

    report = Report(
        **vars(conditions),
        recommendation=with_serving(run, recommendation, drafters, audit),
        results=results,
        validation_results=validation_results,
        sweep_results=[
            server.sweep_result(plain, work, concurrency) for concurrency in work.concurrencies for server in servers
        ],
        refresh=_check_refresh(run, drafters, prompts, results, validation_results, promising.name),
        audit=audit,
        round_milliseconds=None,
        samples=[],
        data=summarise_data(run),
        num_seen_prompts=prompts.num_seen,
        kernel_path={"server": run.vllm.description},
        definitions=DEFINITIONS,
        inputs=inputs,
    )
    return with_conclusions(report)


def _check_refresh(
    run: Run,
    drafters: dict[str, list[StoredDrafter]],
    prompts: EvalPrompts,
    results: Sequence[Result],
    validation_results: Sequence[Result],
    preferred_name: str,
) -> Refresh | None:
    """Takes the validation prompts for the drafter's own, which saves starting one more server."""
    traffic = find_new_traffic(run, drafters, prompts, preferred_name)
    if traffic is None or not validation_results:
        return None

    on_new = next(result for result in results if result.is_same_drafter(traffic.checkpoint.manifest))
    answers = zip(prompts.validation, results_for(on_new, validation_results)[0].per_prompt, strict=True)
    own = [counts for prompt, counts in answers if prompt.row_id < traffic.end_row_id]
    return judge_refresh(on_new, [on_new.per_prompt[index] for index in traffic.new_indices], own)


def _plan_work(run: Run, prompts: EvalPrompts, is_timed: bool) -> VllmWork:
    settings = run.config.eval
    if settings.context_lengths or settings.replay:
        log.warning("eval.context_lengths and eval.replay are for specalign's decoder, and do not apply in vLLM.")

    concurrencies = settings.batch_sizes or _DEFAULT_CONCURRENCIES[run.placement.device.type]
    return VllmWork(
        evaluation=make_workload(run, dataset_name(run), prompts.evaluation, is_timed),
        validation=make_workload(run, VALIDATION, prompts.validation if is_timed else [], is_timed),
        concurrencies=sorted(set(concurrencies)) if is_timed else [],
        num_audit_prompts=settings.audit_prompts,
        num_audit_tokens=settings.audit_tokens,
        timeout_seconds=run.config.vllm.timeout_seconds,
    )


def _longest_request(work: VllmWork) -> int:
    prompts = [*work.evaluation.prompts, *work.validation.prompts]
    return max(map(len, prompts)) + work.evaluation.max_new_tokens


def _measure_drafter(run: Run, checkpoint: StoredDrafter, work: VllmWork) -> list[ServerMeasurements]:
    """Exports the checkpoint to a temporary folder, and starts one server for each draft length."""
    drafter = DrafterId(name=checkpoint.name, method=checkpoint.method, step=checkpoint.step)
    servers = []
    with closing(ScratchFolder(str(run.folder / "vllm"))) as scratch:
        export = write_for_trial(run, checkpoint, scratch.path / checkpoint.name)
        support = export.engine_support(run.source)[VllmEngine.name]
        assert isinstance(support, Supported) and support.path is not None

        for shape in _shapes(run, support):
            launch = Launch(run.source.name, None, str(export.folder / support.path), support, shape)
            flags = [*speculative_flags(launch), *support.flags]
            with run.vllm.serving(flags, layer_ids=(), num_tokens=_longest_request(work)) as endpoint:
                servers.append(measure_server(endpoint, drafter, shape, work))
    return servers


def _shapes(run: Run, support: Supported) -> Sequence[DraftShape]:
    """Returns the chains of `eval.chain_length` and `eval.shapes`, as far as vLLM drafts them with this drafter."""
    config = run.config
    chains = [shape for shape in config.evaluation_shapes if not shape.is_tree]
    return list(dict.fromkeys(map(support.closest_shape, chains)))


def _audit(run: Run, audited: ServerMeasurements, work: VllmWork) -> Audit:
    """Checks the drafting server's answers against the logits of a server that has no drafter."""
    assert audited.audit_samples is not None
    log.info("evaluate: auditing %s as %s against vLLM with no drafter.", audited.drafter.name, audited.shape)
    layer_ids = [FINAL_LAYER_ID]
    with run.vllm.serving(flags=(), layer_ids=layer_ids, num_tokens=_longest_request(work)) as endpoint:
        client = HiddenStateClient(endpoint, run.config.vllm, run.source)
        check_hidden_states(client, run.layerless_target, work.evaluation.prompts[:NUM_CHECKED_TEXTS], layer_ids)
        return run_audit(
            work.evaluation.setup(audited.drafter, audited.shape),
            audited.audit_samples,
            vllm_reference(client, run.layerless_target),
            client.dtype or run.placement.dtype,
        )
