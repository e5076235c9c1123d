"""stage=evaluate: chooses a drafter on the validation prompts, and reports on the evaluation prompts."""

import logging

from specalign.drafters.stored import StoredDrafter
from specalign.evaluation.in_engine import EngineBenchmark
from specalign.evaluation.report.schema import Report, read_report_json
from specalign.evaluation.report.text import is_warning, render_details
from specalign.stages.evaluate_in_vllm import measure_in_vllm, runnable_in_vllm
from specalign.utils.errors import require
from specalign.workspace.evaluation.measurement import measure
from specalign.workspace.evaluation.prompts import choose_prompts
from specalign.workspace.evaluation.reports import describe_conditions, digest_inputs, save_page, save_report
from specalign.workspace.run import Run

log = logging.getLogger(__name__)

_TRACKED_COLUMNS = (
    "name",
    "step",
    "backend",
    "draft_shape",
    "acceptance_rate",
    "accepted_length",
    "tokens_per_second",
    "speedup",
)


def evaluate(
    run: Run, drafters: dict[str, list[StoredDrafter]], reuse: bool, engine: EngineBenchmark | None = None
) -> None:
    """Measures the checkpoints of `drafters`, writes the report, and prints it.

    With `reuse`, an earlier report with the same inputs is printed instead. `engine` is a server to measure too.
    """
    process_group = run.process_group
    if run.config.evaluates_in_vllm:
        drafters = runnable_in_vllm(run, drafters)
        require(
            drafters,
            "The run has no drafter that vLLM can run. Train one, or evaluate with target.engine=transformers. "
            "stage=export needs no evaluation.",
        )
    elif run.config.target.runs_in_vllm:
        log.warning("evaluate: the whole target is loaded here, since specalign does not start the vLLM of this run.")

    prompts = choose_prompts(run)
    conditions = describe_conditions(run, drafters, prompts.evaluation)

    # Rank 0's hardware stands for that of all ranks, so that they agree on whether to measure.
    inputs = process_group.on_main(lambda: digest_inputs(run, conditions, prompts.evaluation))
    # This is read even without `reuse`, so that a report of a newer format stops the command before the work.
    earlier = process_group.on_main(lambda: read_report_json(run.report_file))

    if reuse and earlier and earlier.get("inputs") == inputs:
        log.info("evaluate: reusing %s. stage=evaluate measures again.", run.report_file)
        report = Report.from_json(earlier, run.report_file)
        process_group.on_main(lambda: save_page(run, report))
        _show_details(run, report)
    else:
        if run.config.evaluates_in_vllm:
            report = process_group.on_main(lambda: measure_in_vllm(run, drafters, prompts, conditions, inputs))
        else:
            report = measure(run, drafters, prompts, conditions, inputs, engine=engine)
        process_group.on_main(lambda: save_report(run, report))
        _show_details(run, report)
        # The tracker is opened only now, so that its background process takes no time from the decoders.
        with run.tracker("evaluate") as tracker:
            tracker.log_table("results", _TRACKED_COLUMNS, [result.to_json() for result in report.results])


def _show_details(run: Run, report: Report) -> None:
    for advice in report.advice:
        if is_warning(advice):
            log.warning("%s", advice.text)
    run.show(render_details(report))
