"""Works out how to serve a drafter: the command for a recommendation, and the draft shape for an export."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import ExportManifest
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.engines.commands import MERGED_FOLDER, adapter_note, engine_command, own_command
from specalign.engines.registry import OWN_DECODER
from specalign.engines.support import Supported
from specalign.evaluation.results import DrafterWithShape
from specalign.workspace.run import Run

_EXPORT_NOTE = "stage=all and stage=export write that folder."


@dataclass(frozen=True)
class ServeCommand:
    """What a user types to serve a drafter."""

    command: str
    note: str  # what must be done first; it may be empty


def recommended_shape(export: ExportManifest, support: Supported) -> DraftShape:
    """Returns the export's fastest shape that an engine can draft: a tree only if that engine drafts trees."""
    if export.draft_shape and support.drafts_trees:
        return support.closest_shape(DraftShape.parse(export.draft_shape))
    return support.closest_shape(DraftShape.parse(export.draft_length))


def merged_target_folder(run: Run) -> Path | None:
    """Returns where the export puts the merged target, or None if the run needs none or cannot make one."""
    if run.source.adapter and run.config.serves_in_engine and not run.source.is_quantised:
        return (run.exports_folder / MERGED_FOLDER).resolve()
    return None


def how_to_serve(run: Run, choice: DrafterWithShape, drafters: dict[str, list[StoredDrafter]]) -> ServeCommand:
    """Returns the command that serves this drafter and shape in the engine of `serve`."""
    # Prompt lookup and the untrained draft model have no checkpoint.
    checkpoints = drafters.get(choice.name, [])
    checkpoint = next((stored for stored in checkpoints if choice.is_same_drafter(stored.manifest)), None)
    location = _drafter_location(run, choice, checkpoint)

    engine = run.config.serve
    if engine == OWN_DECODER and run.config.evaluates_in_vllm:
        engine = "vllm"
    if engine == OWN_DECODER:
        note = f"{_EXPORT_NOTE} Its README.md has the commands for other engines." if checkpoint else ""
        return ServeCommand(own_command(run.source, location, choice.draft_shape), note)

    support = get_method(choice.method).engine_support(_served_config(run, checkpoint), run.source)[engine]
    assert isinstance(support, Supported)  # only what the engine runs is recommended
    if not checkpoint and support.path:
        # No export holds the file that the engine reads, so the user must convert the draft model.
        file_kind = "Q8_0 GGUF" if run.config.draft.quantise else "GGUF"
        support = replace(support, path=None, note=f"That file stands for a {file_kind} of the untrained draft.")

    notes = []
    if checkpoint:
        notes.append(_EXPORT_NOTE)
    if engine == "vllm" and run.config.evaluates_in_vllm:
        notes.append(f"It was measured with {run.vllm.description}.")
    if support.note:
        notes.append(support.note)
    folder = merged_target_folder(run)
    merged = str(folder) if folder else None
    if note_on_adapter := adapter_note(run.source, merged):
        notes.append(note_on_adapter)

    command = engine_command(engine, run.source, location, support, DraftShape.parse(choice.draft_shape), merged)
    return ServeCommand(command, note=" ".join(notes))


def _drafter_location(run: Run, choice: DrafterWithShape, checkpoint: StoredDrafter | None) -> str:
    """Returns how a command names the drafter: by its export's folder, as the draft model, or as "lookup"."""
    if checkpoint:
        return str((run.exports_folder / checkpoint.name).resolve())
    if run.draft and choice.step == 0:
        return run.draft.name
    return choice.name


def _served_config(run: Run, checkpoint: StoredDrafter | None) -> dict[str, Any]:
    """Returns the config.json that the engine will read."""
    if checkpoint and checkpoint.config:
        return checkpoint.config
    if not run.draft:
        return {}
    # An adapter has no config. Its export will have the draft model's, with the target's vocabulary size.
    return {key: value for key, value in run.draft.config.to_dict().items() if key != "vocab_size"}
