"""An export's model card: what it is, what was measured, and how to serve it."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from huggingface_hub import ModelCardData

from specalign.data.recipe import wording
from specalign.decoding.shapes import DraftShape
from specalign.drafters.formats.manifest import CheckpointManifest, ExportManifest
from specalign.drafters.stored import StoredDrafter
from specalign.engines.commands import MERGE_FIRST, engine_command, own_command
from specalign.engines.registry import ENGINES, Supported, Unsupported, support_in
from specalign.evaluation.results import Result, decoder_name, estimate, is_of, number
from specalign.target.source import ModelSource

CARD = "README.md"
_NOT_KEPT = ("per_prompt", "differences", "by_category")


def measured(report: dict[str, Any] | None, checkpoint: StoredDrafter) -> dict[str, Any]:
    """What the report knows of this checkpoint. An export's manifest keeps it, since later reports may not."""
    stored = report["checkpoints"] if report else []
    if not report or checkpoint.manifest not in [CheckpointManifest.from_json(each, "The report") for each in stored]:
        return {}

    def own(results: Sequence[Result]) -> list[Result]:
        return [result for result in results if is_of(result, checkpoint.manifest.to_json())]

    results = [{key: value for key, value in r.items() if key not in _NOT_KEPT} for r in own(report["results"])]
    conditions = {key: report[key] for key in ("hardware", "dtype")}
    known: dict[str, Any] = {
        "measured": conditions | {"max_new_tokens": report["settings"]["max_new_tokens"], "results": results}
    }
    if timed := [result for result in own(report["validation_results"]) if result["speedup"]]:
        shapes = [DraftShape.parse(each["draft_shape"]) for each in sorted(timed, key=lambda each: -each["speedup"])]
        fixed = [shape for shape in shapes if shape.is_fixed]
        known |= {"draft_shape": str(fixed[0]), "draft_length": next(each.depth for each in fixed if not each.is_tree)}
    return known


def recommended_shape(export: StoredDrafter, route: Supported) -> DraftShape:
    fastest = _details(export).draft_shape
    shape = fastest if fastest and route.drafts_trees else _details(export).draft_length
    return route.fit(DraftShape.parse(shape))


def render_card(export: StoredDrafter, target: ModelSource, place: str, repository: str | None = None) -> str:
    """Commands find the export at `place`. With a `repository`, the first of them downloads it there."""
    manifest, trained_for = export.manifest, export.manifest.target
    assert trained_for is not None
    metadata = ModelCardData(
        base_model=trained_for.model if trained_for.revision else None,
        library_name="specalign",
        tags=["speculative-decoding", export.method],
    )
    revision = f", revision {_code(trained_for.revision)}" if trained_for.revision else ""
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {export.name}",
        f"A drafter for speculative decoding (method `{export.method}`). Its target is {_code(trained_for.model)}"
        f"{revision}, whose weights have the fingerprint `{trained_for.fingerprint}`. The target checks every "
        "drafted token, so the drafter changes the speed and not the output.",
        *_figures(_details(export)),
        "## Serving",
        *_before_serving(export, target, place, repository),
        *_commands(export, target, place),
        *_recipe(manifest),
        "## Other layouts" if _details(export).layouts else "",
        "\n".join(f"- `{path}`: {what}" for path, what in _details(export).layouts.items()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _details(export: StoredDrafter) -> ExportManifest:
    assert export.export is not None
    return export.export


def _code(text: object) -> str:
    """A user's path or setting must not become markup."""
    return "`" + " ".join(str(text).split()).replace("`", "'").replace("|", "¦") + "`"


def _block(code: str) -> str:
    return textwrap.indent(code, "    ", lambda _: True)


def _table(*rows: Sequence[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _figures(manifest: ExportManifest) -> Iterator[str]:
    yield "## Measured"
    if not (known := manifest.measured):
        yield "Nothing yet, so it may be slower than plain decoding. Run `stage=evaluate`, and export again."
        return
    first, hardware = known["results"][0], known["hardware"]
    yield (
        f"{first['num_prompts']} prompts of {_code(first['dataset'])}, up to {known['max_new_tokens']} new tokens, "
        f"temperature {first['temperature']:g}, batch size 1, with 95% intervals. specalign's decoder ran on "
        f"{hardware['device']} in {known['dtype']}. A speed holds for the decoder that it was measured in."
    )
    header = ["Decoder", "Shape", "Acceptance rate", "Accepted length", "Tokens/s", "Speedup", "Verdict"]
    yield _table(header, *map(_row, known["results"]))


def _row(result: Result) -> list[str]:
    acceptance = number(result["acceptance_rate"]), estimate(result, "accepted_length")
    speed = number(result["tokens_per_second"], ".1f"), estimate(result, "speedup"), result["verdict"] or "-"
    return [decoder_name(result), result["draft_shape"], *acceptance, *speed]


def _before_serving(export: StoredDrafter, target: ModelSource, place: str, repository: str | None) -> Iterator[str]:
    if _details(export).draft_shape:
        yield (
            "Each engine's command has the fixed shape that was fastest on the validation rows, in specalign's "
            "decoder. That decoder chooses its own shape in each round, unless it is given `draft_shape`."
        )
    else:
        yield "No draft length has been timed for this checkpoint, so the commands have a default."
    if target.adapter:
        yield MERGE_FIRST
    if repository:
        yield _block(shlex.join(["hf", "download", repository, "--local-dir", place]))


def _commands(export: StoredDrafter, target: ModelSource, place: str) -> Iterator[str]:
    routes = export.engine_support(target)
    for key, engine in ENGINES.items():
        yield f"### {engine.title}"
        route = support_in(routes, key, export.method)
        if isinstance(route, Unsupported):
            yield f"Not supported: {route.reason}."
            continue
        yield route.note
        yield "The command asks for the whole block, since the drafter was trained on no shorter one." * bool(
            route.block
        )
        yield _block(engine_command(key, target, place, route, recommended_shape(export, route)))
        watch = f"Watch the {engine.watch}. A drafter that stops being accepted only slows the server down."
        yield "\n".join(f"- {line}" for line in (*engine.advice, watch, engine.checked))
    if "transformers" in routes:
        yield "### transformers"
        yield _block(_assisted_generation(place, _details(export).draft_length))
    yield "### specalign"
    yield _block(own_command(target, place))


def _assisted_generation(place: str, length: int) -> str:
    return (
        f"draft = AutoModelForCausalLM.from_pretrained({place!r}).to(target.device)\n"
        f"draft.generation_config.num_assistant_tokens = {length}\n"
        "draft.generation_config.num_assistant_tokens_schedule = 'constant'\n"
        "draft.generation_config.assistant_confidence_threshold = 0.0\n"
        "output = target.generate(**inputs, assistant_model=draft)"
    )


def _recipe(manifest: CheckpointManifest) -> Iterator[str]:
    yield "## Recipe"
    if origin := manifest.imported:
        yield f"Imported from {_code(origin.model)}, and not trained here. That drafter's licence applies."
        return
    versions = ", ".join(f"{name} {version}" for name, version in manifest.software.items())
    starts = [f" It started from {_code(start.model)}." for start in (manifest.draft, manifest.start) if start]
    yield (
        f"Step {manifest.step} of {manifest.num_steps}, on the run's corpus, in rows of up to "
        f"{manifest.longest_row} tokens; acceptance may fall beyond that.{''.join(starts)} Software: {versions}."
    )
    yield _table(["Setting", "Value"], *([_code(wording(key)), _code(value)] for key, value in manifest.recipe.items()))
