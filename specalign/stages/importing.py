"""stage=import: a published drafter becomes one of the run's, at step 0."""

import logging
from pathlib import Path

from specalign.decoding.loop import Decoder
from specalign.decoding.sampling import Sampling
from specalign.decoding.shapes import DraftShape
from specalign.drafters.portable import Weights, read_portable, write_portable
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.errors import require
from specalign.evaluation.machine import describe_software
from specalign.evaluation.metrics import Acceptance
from specalign.files import remove_folder
from specalign.stages.engine import require_servable
from specalign.stages.run import Run
from specalign.target.chat import encode_chat
from specalign.target.source import hub_revision
from specalign.training.checkpoints import read_checkpoints, staged_checkpoint

log = logging.getLogger(__name__)

DEFAULT_NAME = "imported"
# Prompts of its own, so that nothing is chosen on those that a report uses.
_TRIAL_PROMPTS = (
    "Describe how a bicycle's gears work.",
    "Write a function that reverses the words of a sentence.",
    "A tank holds 84 litres and loses 7 an hour. When is it empty?",
)
_TRIAL_TOKENS, _USELESS = 48, 1.05


def import_drafter(run: Run) -> None:
    settings, name = run.config.imported, run.config.name or DEFAULT_NAME
    stored = StoredDrafter.find(str(settings.model), settings.revision)
    require(
        get_method(stored.method).published,
        f"{settings.model} is not an EAGLE or Medusa drafter. If it is a language model, give it as draft.model.",
    )
    folder = run.checkpoints_folder / name
    recipe = {"stage": "import", "the imported drafter (imported.model's weights or config)": stored.fingerprint}
    recipe["the target (target.model's weights or config)"] = run.source.fingerprint
    with run.lock(f"checkpoints-{name}") as lock:
        require(lock.acquire(write=True), f"Another command is writing {folder}. Wait for it, or give another name.")
        earlier = read_checkpoints(folder)
        if earlier and run.can_reuse(f"The drafter in {folder}", earlier[-1].manifest["recipe"], recipe, "name"):
            log.info("import: %s already holds %s.", folder, settings.model)
            return
        (config, tensors), accepted_length = _best_reading(run, stored)
        origin = str(stored.folder) if Path(str(settings.model)).expanduser().is_dir() else settings.model
        manifest = {
            **{"name": name, "method": stored.method, "step": 0, "num_steps": 0, "draft": None, "corpus": None},
            "target": run.source.identity(),
            "imported": {"model": origin, "revision": hub_revision(stored.folder)},
            "recipe": recipe,
            "validation": {"accepted_length": accepted_length},
            "software": describe_software(),
        }
        with staged_checkpoint(run.checkpoints_folder, manifest) as staging:
            write_portable(staging, config, tensors)
            # What the user's engine would run wrongly is refused while nothing has been replaced.
            require_servable(run, StoredDrafter(staging, manifest))
        for checkpoint in earlier:
            if checkpoint.step:
                remove_folder(checkpoint.folder)
    log.info(
        "import: wrote %s. Evaluate or export it with name=%s, or give it as train.warm_start.", folder / "step-0", name
    )


def _best_reading(run: Run, stored: StoredDrafter) -> tuple[Weights, float]:
    """A misread drafter loads as well as a sound one, so each reading drafts a few answers."""
    target, trials = run.target, []
    if not stored.is_published:
        stored.warn_if_trained_for_another(run.source)
    for weights in stored.readings(target) if stored.is_published else [read_portable(stored.folder)]:
        decoder, rounds = Decoder(target, stored.load_reading(weights, target), DraftShape.chain(3)), []
        for text in _TRIAL_PROMPTS:
            prompt = encode_chat(run.source.tokenizer, [{"role": "user", "content": text}])
            rounds += decoder.decode(prompt, _TRIAL_TOKENS, Sampling(), run.source.stop_ids).rounds
        trials.append((weights, Acceptance.of(rounds).accepted_length))
        taps = [tap for tap in decoder.proposer.taps if tap >= 0] if decoder.proposer else []
        reading = f", reading the inputs of layers {taps}" if taps else ""
        log.info("import: accepted length %.2f on %d trial prompts%s.", trials[-1][1], len(_TRIAL_PROMPTS), reading)
    best = max(trials, key=lambda trial: trial[1])
    if best[1] < _USELESS:
        log.warning("%s accepts almost none of its drafts. Was it trained for that model?", run.source.name)
    return best
