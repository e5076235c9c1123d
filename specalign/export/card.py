"""Renders an export's model card: what the drafter is, what was measured, how to serve it, and how it was trained."""

import shlex
import textwrap
from collections.abc import Sequence

from huggingface_hub import ModelCardData

from specalign.data.recipe import wording
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import MANIFEST, CheckpointManifest, ExportManifest
from specalign.drafters.stored import StoredDrafter
from specalign.engines.commands import adapter_note, engine_command, own_command
from specalign.engines.registry import ENGINES
from specalign.engines.support import Support, Unsupported, support_in
from specalign.evaluation.report.formatting import decoder_name, number, with_interval
from specalign.export.measured import Measured
from specalign.target.source import ModelSource
from specalign.utils.serialization import from_json
from specalign.workspace.serve_command import recommended_shape

CARD = "README.md"


def render_card(
    drafter: StoredDrafter, target: ModelSource, location: str, repository: str | None = None, merged: str | None = None
) -> str:
    """Returns the card as Markdown.

    Its commands expect the export at `location`. With a `repository`, the first of them downloads it there.
    `merged` is the folder of an adapter's merged model.
    """
    export = drafter.export
    assert export is not None
    measured = from_json(Measured, export.measured, drafter.folder / MANIFEST) if export.measured else None

    paragraphs = _introduction(drafter.manifest)
    paragraphs += _measured_section(measured)
    paragraphs += _serving_introduction(export, measured, location, repository)
    if note := adapter_note(target, merged):
        paragraphs.append(note)

    support_by_engine = drafter.engine_support(target)
    for engine in ENGINES:
        support = support_in(support_by_engine, engine, drafter.method)
        paragraphs += _engine_section(engine, support, export, target, location, merged)
    if "transformers" in support_by_engine:
        paragraphs += _transformers_section(location, export.draft_length)
    paragraphs += [
        "### specalign",
        "This decoder chooses its own shape in each round, unless it is given a fixed `draft_shape`.",
        _code_block(own_command(target, location, measured.adaptive_shape if measured else None)),
    ]

    paragraphs += _recipe_section(drafter.manifest)
    paragraphs += _layouts_section(export.layouts)
    return "\n\n".join(paragraphs) + "\n"


def _introduction(manifest: CheckpointManifest) -> list[str]:
    """Returns the Hub's metadata, the title, and a paragraph that names the target."""
    trained_for = manifest.target
    assert trained_for is not None
    metadata = ModelCardData(
        base_model=trained_for.model if trained_for.revision else None,  # only a model from the Hub has a revision
        library_name="specalign",
        tags=["speculative-decoding", manifest.method],
    )

    target_name = _inline_code(trained_for.model)
    if trained_for.revision:
        target_name += f", revision {_inline_code(trained_for.revision)}"
    return [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {manifest.name}",
        f"A drafter for speculative decoding (method `{manifest.method}`). Its target is {target_name}, whose weights "
        f"have the fingerprint `{trained_for.fingerprint}`. The target checks every drafted token, so the drafter "
        "changes the speed and not the output.",
    ]


def _measured_section(measured: Measured | None) -> list[str]:
    title = "## Measured"
    if measured is None:
        return [title, "Nothing yet, so it may be slower than plain decoding. Run `stage=evaluate`, and export again."]

    first = measured.results[0]
    conditions = (
        f"{first.num_prompts} prompts of {_inline_code(first.dataset)}, up to {measured.max_new_tokens} new tokens, "
        f"temperature {first.temperature:g}, batch size 1, with 95% intervals. "
        f"It was measured in {decoder_name(first.backend)}, on {measured.hardware['device']} in {measured.dtype}. "
        "A speed holds for the decoder that it was measured in."
    )
    if measured.is_compressed:
        conditions += " `draft.compress` was on, so an engine's acceptance may be a little higher."
    header = ["Decoder", "Shape", "Acceptance rate", "Accepted length", "Tokens/s", "Speedup", "Verdict"]
    rows = [
        [
            decoder_name(result.backend),
            result.draft_shape,
            number(result.acceptance_rate),
            with_interval(result, "accepted_length"),
            number(result.tokens_per_second, ".1f"),
            with_interval(result, "speedup"),
            result.verdict or "-",
        ]
        for result in measured.results
    ]
    return [title, conditions, _table(header, rows)]


def _serving_introduction(
    export: ExportManifest, measured: Measured | None, location: str, repository: str | None
) -> list[str]:
    """Says where the commands' draft shapes come from, and what to do before any of the commands."""
    paragraphs = ["## Serving"]
    results = measured.results if measured else []
    timed = [DraftShape.parse(result.draft_shape) for result in results if result.backend == results[0].backend]
    fixed_shapes = [str(shape) for shape in timed if shape.has_constant_size]
    if export.draft_shape and len(fixed_shapes) > 1:
        paragraphs.append(
            f"Each engine's command has the shape that was fastest on the validation rows, in "
            f"{decoder_name(results[0].backend)}, of those among {', '.join(fixed_shapes)} that the engine drafts."
        )
    elif export.draft_shape:
        paragraphs.append(
            f"The commands have {export.draft_shape}, the only fixed shape that was timed. `eval.shapes` times others."
        )
    else:
        paragraphs.append("No draft length has been timed for this checkpoint, so the commands have a default.")

    if repository:
        paragraphs.append(_code_block(shlex.join(["hf", "download", repository, "--local-dir", location])))
    return paragraphs


def _engine_section(
    engine_key: str, support: Support, export: ExportManifest, target: ModelSource, location: str, merged: str | None
) -> list[str]:
    """Gives one engine's command and advice, or the reason that it cannot run the drafter."""
    engine = ENGINES[engine_key]
    paragraphs = [f"### {engine.title}"]
    if isinstance(support, Unsupported):
        return [*paragraphs, f"Not supported: {support.reason}."]

    if support.note:
        paragraphs.append(support.note)
    if support.block:
        paragraphs.append("The command asks for the whole block, since the drafter was trained on no shorter one.")

    command = engine_command(engine_key, target, location, support, recommended_shape(export, support), merged)
    paragraphs.append(_code_block(command))

    monitoring = (
        f"Watch the {engine.acceptance_metric}. A drafter that stops being accepted only slows the server down."
    )
    paragraphs.append(_bullets([*engine.advice, monitoring, engine.tested_with]))
    return paragraphs


def _transformers_section(location: str, draft_length: int) -> list[str]:
    """Shows assisted generation with a fixed chain."""
    code = (
        f"draft = AutoModelForCausalLM.from_pretrained({location!r}).to(target.device)\n"
        f"draft.generation_config.num_assistant_tokens = {draft_length}\n"
        "draft.generation_config.num_assistant_tokens_schedule = 'constant'\n"
        "draft.generation_config.assistant_confidence_threshold = 0.0\n"
        "output = target.generate(**inputs, assistant_model=draft)"
    )
    return ["### transformers", _code_block(code)]


def _recipe_section(manifest: CheckpointManifest) -> list[str]:
    title = "## Recipe"
    if manifest.imported:
        origin = _inline_code(manifest.imported.model)
        return [title, f"Imported from {origin}, and not trained here. That drafter's licence applies."]

    sentences = [
        f"Step {manifest.step} of {manifest.num_steps}, on the run's corpus, in rows of up to "
        f"{manifest.longest_row} tokens; acceptance may fall beyond that."
    ]
    if manifest.model_written:
        sentences.append(manifest.model_written)
    for start in (manifest.draft, manifest.start):
        if start:
            sentences.append(f"It started from {_inline_code(start.model)}.")
    versions = ", ".join(f"{name} {version}" for name, version in manifest.software.items())
    sentences.append(f"Software: {versions}.")

    rows = [[_inline_code(wording(key)), _inline_code(value)] for key, value in manifest.recipe.items()]
    return [title, " ".join(sentences), _table(["Setting", "Value"], rows)]


def _layouts_section(layouts: dict[str, str]) -> list[str]:
    if not layouts:
        return []
    return ["## Other layouts", _bullets([f"`{path}`: {description}" for path, description in layouts.items()])]


def _inline_code(value: object) -> str:
    """Formats a user's path or setting as code, on one line, so that nothing in it can become markup."""
    one_line = " ".join(str(value).split())
    harmless = one_line.replace("`", "'").replace("|", "¦")
    return f"`{harmless}`"


def _code_block(code: str) -> str:
    return textwrap.indent(code, "    ", predicate=lambda _: True)


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
