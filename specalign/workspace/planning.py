"""Collects from a run what the estimates of `specalign.planning` read."""

from specalign.planning.disk import OutputFolders
from specalign.planning.planned_run import CorpusSize, PlannedRun, plan_drafters
from specalign.workspace.run import Run


def planned_run(run: Run, corpus_size: CorpusSize, methods_by_name: dict[str, str]) -> PlannedRun:
    draft = run.draft_spec.model
    drafters = plan_drafters(run.config, methods_by_name, run.source, draft)
    return PlannedRun(config=run.config, target=run.source, corpus=corpus_size, drafters=drafters, draft=draft)


def output_folders(run: Run) -> OutputFolders:
    return OutputFolders(run=run.folder, corpus=run.corpus_folder)
