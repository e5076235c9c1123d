"""Lists what each stage needs and makes. The stages themselves are in `specalign.stages`.

The table is here because the config's checks and the workspace read it too.
"""

from dataclasses import dataclass
from enum import Enum, auto

from specalign.drafters.registry import method_names


class Trains(Enum):
    """Says which drafters a stage trains. `stage=plan` only estimates them."""

    NOTHING = auto()
    ITS_METHOD = auto()  # the method that the stage is named after
    ALL_METHODS = auto()  # every method of `methods`
    NAMED_IF_MISSING = auto()  # the drafter that `name` gives, unless it has a checkpoint
    ALL_IF_MISSING = auto()  # the same, but with no `name` and no checkpoint at all, every method of `methods`


class NeedsCorpus(Enum):
    """Says when a stage needs the corpus. A stage that needs it and finds none generates it."""

    NEVER = auto()
    ALWAYS = auto()
    TO_TRAIN = auto()  # only if it has to train a drafter first
    UNLESS_EVAL_PATH = auto()  # not if `eval.path` gives the prompts and no drafter was trained on a corpus


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """Describes one value of `stage`."""

    # What it needs.
    needs_corpus: NeedsCorpus
    needs_weights: bool = True  # if not, only the models' configs and tokenizers are downloaded
    derives_draft: bool = True  # whether it applies `draft.layers`, `draft.num_layers` and `draft.quantise`
    special_settings: tuple[str, ...] = ()  # config keys that are refused by every stage that does not list them

    # What it makes.
    trains: Trains = Trains.NOTHING
    makes_report: bool = False
    makes_exports: bool = False

    # Its `seed` is the seed of the corpus, and the run remembers it. In other stages it is one drafter's or report's.
    sets_run_seed: bool = False
    # It may replace the corpus although it trains nothing, and it does not wait for another command to write it.
    makes_only_corpus: bool = False
    # It reuses a report that is up to date, accepts a run with nothing to export, and always remembers `serve`.
    is_whole_run: bool = False


def stage_table() -> dict[str, StageSpec]:
    """Returns every stage by name. Each method is a stage too."""
    training = StageSpec(needs_corpus=NeedsCorpus.ALWAYS, trains=Trains.ITS_METHOD, special_settings=("budget",))
    return {
        "all": StageSpec(
            needs_corpus=NeedsCorpus.ALWAYS,
            special_settings=("budget",),
            trains=Trains.ALL_METHODS,
            makes_report=True,
            makes_exports=True,
            sets_run_seed=True,
            is_whole_run=True,
        ),
        "generate": StageSpec(needs_corpus=NeedsCorpus.ALWAYS, sets_run_seed=True, makes_only_corpus=True),
        **dict.fromkeys(method_names(), training),
        "import": StageSpec(needs_corpus=NeedsCorpus.NEVER, special_settings=("imported.model",)),
        "evaluate": StageSpec(
            needs_corpus=NeedsCorpus.UNLESS_EVAL_PATH,
            special_settings=("eval.server.url",),
            trains=Trains.NAMED_IF_MISSING,
            makes_report=True,
        ),
        "export": StageSpec(
            needs_corpus=NeedsCorpus.TO_TRAIN,
            special_settings=("export.step", "export.push_to"),
            trains=Trains.ALL_IF_MISSING,
            makes_exports=True,
        ),
        "plan": StageSpec(needs_corpus=NeedsCorpus.NEVER, needs_weights=False, trains=Trains.ALL_METHODS),
        "download": StageSpec(
            needs_corpus=NeedsCorpus.NEVER,
            derives_draft=False,
            special_settings=("imported.model",),
        ),
    }
