"""The base class of every speculative decoding method."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from specalign.data.batches import Batch
from specalign.decoding.proposer import Proposer
from specalign.drafters.build_context import BuildContext
from specalign.drafters.common.draft_model_proposer import DraftModelProposer
from specalign.drafters.common.scoring import LossContext, LossOutput
from specalign.drafters.formats.portable import PortableWeights, read_portable, write_portable
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.module import DrafterModule
from specalign.drafters.settings import MethodSettings
from specalign.engines.registry import SupportByEngine
from specalign.target.head import TargetHead
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.utils.errors import UserError

log = logging.getLogger(__name__)

SettingsT = TypeVar("SettingsT", bound=MethodSettings)
ModuleT = TypeVar("ModuleT", bound=DrafterModule)


class Method(ABC, Generic[SettingsT, ModuleT]):
    """Says how one kind of drafter is built, trained, loaded for decoding and exported.

    A method holds no state. In every signature, `draft` is the model of `draft.model`, and is None unless the method's
    settings have `needs_draft_model`.
    """

    # Whether training starts from weights that the target ships with. They are measured as step 0, and the method's
    # name then stands for them in specalign's decoder.
    starts_trained: ClassVar[bool] = False
    # Whether Muon can train the module's `hidden_matrices`. It must have other trained weights too, for AdamW.
    supports_muon: ClassVar[bool] = False
    # Why its drafter runs as it is stored even under `draft.compress`, if that is so.
    compression_unsupported_reason: ClassVar[str | None] = None
    # A budget prefers the method with the lowest rank, unless a trial shows it to be clearly behind another.
    budget_rank: ClassVar[int] = 10
    # How fast acceptance grows with the data, as the exponent of `evaluation/scaling_law.py`. A budget extrapolates its
    # trial with this. The default is EAGLE-3's on SmolLM2-360M, from 15,000 to 180,000 tokens.
    data_exponent: ClassVar[float] = 0.35

    def __init__(self, name: str) -> None:
        self.name = name  # the name of the method's folder, which is also its stage and its config section

    # Before any weights are loaded.

    def unsupported_reason(self, settings: SettingsT, target: ModelSource) -> str | None:
        """Returns why the method does not apply to this target at all. `stage=all` then leaves it out."""
        return None

    @abstractmethod
    def prepare(self, settings: SettingsT, target: ModelSource, draft: ModelSource | None) -> tuple[int, ...]:
        """Checks the settings against the models, and returns the ids of the target's layers that the drafter reads."""

    def other_models(self, settings: SettingsT, target: ModelSource) -> dict[str, ModelSource]:
        """Finds the models that the method's own settings name, by the setting's key."""
        return {}

    @abstractmethod
    def estimate_memory(self, settings: SettingsT, target: ModelSource, draft: ModelSource | None) -> MemoryEstimate:
        """Counts the drafter's weights and activations from configs alone, for `stage=plan` and the disk check."""

    def settings_for_data(self, settings: SettingsT, target: ModelSource, num_tokens: float) -> dict[str, Any]:
        """Returns the settings that a budget changes for a corpus of this many answer tokens."""
        return {}

    def warm_start_settings(
        self, settings: SettingsT, start: Path, target: ModelSource, draft: ModelSource | None
    ) -> dict[str, Any]:
        """Checks the checkpoint or export in `start`, and returns the settings that its weights fix."""
        raise UserError(f"{self.name} cannot continue from train.warm_start. Leave it unset.")

    # Training.

    @abstractmethod
    def build(self, settings: SettingsT, context: BuildContext) -> ModuleT:
        """Makes the module to train, on the target's device, and sets its `settings`."""

    @abstractmethod
    def loss(self, module: ModuleT, batch: Batch, context: LossContext) -> LossOutput:
        """Runs the module on a batch, and scores it against the target."""

    @abstractmethod
    def save(self, module: ModuleT, folder: Path) -> None:
        """Writes the weights of a checkpoint, as safetensors."""

    # Decoding.

    @abstractmethod
    def load_proposer(self, folder: Path, target: ModelRunner) -> Proposer:
        """Loads a checkpoint or an export for specalign's decoder."""

    # Serving.

    @abstractmethod
    def export(self, checkpoint: Path, folder: Path, target: ModelSource) -> None:
        """Writes the checkpoint into `folder`, in the form that `load_proposer` and the engines read."""

    def write_layouts(self, folder: Path, target: ModelSource, draft_length: int) -> dict[str, str]:
        """Adds to an export the layouts that some engines need. Returns a description of each, by its path there."""
        return {}

    def has_same_weights(self, checkpoint: Path, folder: Path, target: ModelSource) -> bool:
        """Returns True if an export's tensors are the checkpoint's, byte for byte. Otherwise both are made to draft."""
        return False

    def planned_config(self, settings: SettingsT, target: ModelSource) -> dict[str, Any]:
        """Returns the keys of the drafter's config.json that `engine_support` reads, before it is trained."""
        return {}

    def engine_support(self, config: dict[str, Any], target: ModelSource) -> SupportByEngine:
        """Says how each engine runs the drafter with this config.json, or why it cannot."""
        return {}


class PortableMethod(Method[SettingsT, ModuleT]):
    """A method whose checkpoints and exports are both a config.json and a model.safetensors."""

    @abstractmethod
    def make_proposer(self, weights: PortableWeights, folder: Path, target: ModelRunner) -> Proposer:
        """Builds the proposer from a config and its tensors. `folder` is only for error messages."""

    def load_proposer(self, folder: Path, target: ModelRunner) -> Proposer:
        return self.make_proposer(read_portable(folder), folder, target)

    def export(self, checkpoint: Path, folder: Path, target: ModelSource) -> None:
        # Reading casts the fp32 checkpoint to the dtype that its config names.
        config, tensors = read_portable(checkpoint)
        write_portable(folder, config, tensors)

    def recognises_published(self, folder: Path, config: dict[str, Any]) -> bool:
        """Returns whether another trainer saved this kind of drafter there. Pickled weights may not be fetched yet."""
        return False

    def read_published(self, folder: Path, config: dict[str, Any], target: TargetHead) -> list[PortableWeights]:
        """Converts a recognised drafter to the portable layout.

        An ambiguous config gives one result for each way to read it, the likeliest first.
        """
        raise NotImplementedError(f"{self.name} recognises a published drafter, so it must read one.")


class DraftModelMethod(Method[SettingsT, ModuleT]):
    """A method whose drafter is a whole language model, and so reads none of the target's hidden states.

    Such a method also loads any untrained causal model, and can draft in another process for SSD.
    """

    @abstractmethod
    def load_draft_model(self, folder: Path, target: ModelSource, vocab_size: int, placement: Placement) -> ModelRunner:
        """Loads a checkpoint, an export or a plain model, with its vocabulary resized to the target's `vocab_size`."""

    def load_proposer(self, folder: Path, target: ModelRunner) -> Proposer:
        draft = self.load_draft_model(folder, target.source, target.vocab_size, target.placement)
        if draft.layer_path.name == "stock" and target.layer_path.name != "stock":
            log.warning("Decoder layers of %s: %s.", draft.source.name, draft.layer_path)
        return DraftModelProposer(draft)
