"""Builds the recipe of each thing that a run makes: all the inputs that would change it.

The recipe is stored in the output's manifest, and `reuse.py` compares it with that of a later command.
"""

from dataclasses import asdict

from specalign.data import recipe as inputs
from specalign.data.corpus import Corpus
from specalign.data.recipe import Recipe, without_defaults
from specalign.drafters.registry import get_method
from specalign.drafters.stored import StoredDrafter
from specalign.training.optimiser_choice import ADAMW, with_optimiser
from specalign.utils.digests import digest
from specalign.utils.nested import flatten
from specalign.workspace.run import Run

# The keys of `train` that are left out of a drafter's recipe, so that training may resume with other values. They
# change the speed, the memory or which checkpoints are kept, but not the weights.
_TRAIN_KEYS_OUTSIDE_RECIPE = (
    "strategy",
    "batch_size",  # only its product with accumulation_steps counts
    "accumulation_steps",
    "loss_chunk_size",
    "save_minutes",
    "keep_checkpoints",
    "max_skipped_steps",
    "offload_optimizer",
    "gradient_checkpointing",
    "packing",
    "compile",
    "together",
    "warm_start",  # its weights count, and not its path
)


def corpus_recipe(run: Run) -> Recipe:
    """Returns the recipe of the corpus, without the digest of the prompts, which takes reading them all."""
    config = run.config
    source = run.source
    recipe: Recipe = {
        inputs.TARGET: source.fingerprint,
        inputs.TARGET_TOKENIZER: digest(source.tokenizer.get_vocab()),
        # A template may write today's date, so its text counts, and not its output.
        inputs.TARGET_CHAT_TEMPLATE: digest(source.tokenizer.chat_template),
        inputs.TARGET_STOP_TOKENS: sorted(source.stop_ids),
        "data.held_out_fraction": config.data.held_out_fraction,
        "data.max_held_out": config.data.max_held_out,
        "data.thinking": config.data.thinking,
        "data.answers": config.data.answers,
        "generate.max_new_tokens": config.generate.max_new_tokens,
        inputs.TEMPLATE_KWARGS: config.data.template_kwargs,
        inputs.SYNTHETIC_ROWS: config.data.num_synthetic_rows,
        inputs.DESCRIBE: config.data.describe if config.data.num_synthetic_rows else None,
    }

    recipe |= flatten({"generate": asdict(run.sampling(config.generate))})
    if config.generate.temperature:
        recipe["seed"] = config.seed
    return without_defaults(recipe)


def training_recipe(run: Run, method: str, corpus: Corpus | None) -> Recipe:
    """Returns the recipe of a drafter's checkpoints. `corpus` is None while the corpus has yet to be generated."""
    config = run.config
    settings = config.method(method)
    train = {key: value for key, value in asdict(config.train).items() if key not in _TRAIN_KEYS_OUTSIDE_RECIPE}
    draft = run.draft if settings.needs_draft_model else None
    warm_start = run.start_of(method)

    # A model's weights count, and not its path.
    models = get_method(method).other_models(settings, run.source)
    own = asdict(settings) | {key: f"weights {model.fingerprint}" for key, model in models.items()}

    optimiser = config.train.optimizer if get_method(method).supports_muon else ADAMW
    return with_optimiser(flatten({"train": train, method: own}), optimiser) | {
        inputs.ROWS_PER_STEP: config.train.rows_per_step,
        "stage": method,
        "seed": config.seed,
        inputs.CORPUS: corpus.id if corpus else None,
        inputs.TARGET: run.source.fingerprint,
        inputs.DRAFT: draft.fingerprint if draft else None,
        inputs.WARM_START: warm_start.fingerprint if warm_start else None,
    }


def import_recipe(run: Run, imported: StoredDrafter) -> Recipe:
    """Returns the recipe of an imported drafter's checkpoint."""
    return {
        "stage": "import",
        inputs.IMPORTED: imported.fingerprint,
        inputs.TARGET: run.source.fingerprint,
    }
