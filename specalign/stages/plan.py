"""stage=plan: estimates what a run will need, and says what to change if it will not fit."""

import itertools

from specalign.data.misreadings import show_first_prompt
from specalign.data.prompt_table import PromptTable, to_record_batches
from specalign.data.prompts import encode_prompts, open_read_log, stream_conversations
from specalign.planning.disk import OutputFolders
from specalign.planning.hardware import choose_hardware
from specalign.planning.planned_run import CorpusSize, PlannedRun, estimate_corpus_size, plan_drafters
from specalign.planning.render import render_plan
from specalign.workspace.run import Run

_NUM_SAMPLED_PROMPTS = 2000  # only these are tokenised; the rest are just counted


def print_plan(run: Run, methods_by_name: dict[str, str]) -> None:
    """Prints the plan for generating the corpus and training these drafters."""
    planned = planned_run(run, _sample_corpus_size(run), methods_by_name)
    hardware = choose_hardware(run.config, run.source, run.process_group)
    folders = OutputFolders(run=run.folder, corpus=run.corpus_folder)
    print(render_plan(planned, hardware, folders, derived_draft_bytes=run.draft_spec.disk_bytes))


def planned_run(run: Run, corpus_size: CorpusSize, methods_by_name: dict[str, str]) -> PlannedRun:
    """Collects from the run what the estimates read."""
    draft = run.draft_spec.model
    drafters = plan_drafters(run.config, methods_by_name, run.source, draft)
    return PlannedRun(config=run.config, target=run.source, corpus=corpus_size, drafters=drafters, draft=draft)


def _sample_corpus_size(run: Run) -> CorpusSize:
    data = run.config.data
    read_log = open_read_log(data.dataset_spec)
    conversations = stream_conversations(data.dataset_spec, read_log)

    sample = list(itertools.islice(conversations, _NUM_SAMPLED_PROMPTS))
    num_prompts = len(sample) + sum(1 for _ in conversations)

    prompts = encode_prompts(sample, run.encoder, read_log)
    show_first_prompt(run.source.tokenizer, prompts[0].token_ids, prompts[0].place)
    return estimate_corpus_size(
        run.config, PromptTable(list(to_record_batches(prompts))), num_prompts, run.context_length
    )
