"""A run folder, and the models that its stages share."""

import logging
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from specalign.config.remembered import corpus_folder
from specalign.config.schema import Config, SamplingSettings
from specalign.data.corpus import Corpus
from specalign.data.encoding import PromptEncoder
from specalign.data.prompts import Prompt, read_prompts
from specalign.data.recipe import Recipe, changed_inputs, describe_changes, with_version_1_keys
from specalign.decoding.defaults import default_repetition_penalty, warn_about_defaults
from specalign.decoding.sampling import SamplingParams
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.drafters.formats.manifest import ADAPTER, MANIFEST
from specalign.drafters.stored import StoredDrafter
from specalign.target.architecture import context_length, require_attention_only
from specalign.target.loading import Placement
from specalign.target.runner import ModelRunner
from specalign.target.sizes import device_bytes, should_shard, weight_bytes
from specalign.target.source import ModelSource, hub_revision, locate
from specalign.training.tracking import Tracker
from specalign.utils.errors import UserError, require
from specalign.utils.locks import Lock
from specalign.utils.memory import release_memory
from specalign.workspace.derived_draft import DraftRecipe

log = logging.getLogger(__name__)


class Run:
    """Making one checks the models but loads no weights; the target is loaded when a stage first needs it."""

    def __init__(self, config: Config, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.config, self.process_group, self.folder = config, process_group, Path(config.run_dir).expanduser()
        self.corpus_folder = corpus_folder(config.run_dir, config.corpus.path)
        self.checkpoints_folder = self.folder / "checkpoints"
        self.exports_folder = self.folder / "export"
        self.report_file, self.page_file = self.folder / "report.json", self.folder / "report.html"
        target = config.target
        require(not self.folder.is_file(), f"run_dir={self.folder} is a file. Give a folder.")
        require(
            not self.folder.resolve().is_relative_to(self.corpus_folder.resolve()),
            f"corpus.path={self.corpus_folder} is or contains run_dir. Give the corpus a folder of its own.",
        )
        if not target.model:
            raise UserError("target.model is empty. Give a Hub id or a folder.")
        self.source = ModelSource.find(target.model, target.revision, target.trust_remote_code, config.stage != "plan")
        require_attention_only(self.source.name, self.source.config)
        warn_about_defaults(self.source)
        self.context_length = context_length(self.source.text_config)
        self.draft_recipe = DraftRecipe(self)

    @cached_property
    def draft(self) -> ModelSource | None:
        """The first use must be on every rank."""
        return self.draft_recipe.make()

    @cached_property
    def placement(self) -> Placement:
        target, process_group = self.config.target, self.process_group
        require(
            process_group.size == 1 or ":" not in target.device,
            f"target.device={target.device} would put {process_group.size} ranks on one card. Use auto.",
        )
        placement = Placement.choose(
            self.source, target.device, target.dtype, target.linear_kernel, target.layer_kernel
        )
        if process_group.size == 1:
            return placement
        if placement.device.type == "cuda":
            process_group.check_cards(placement.device)
        is_sharded = target.shard
        if is_sharded is None:
            memory = min(process_group.gather(device_bytes(placement.device, process_group.local_size)))
            is_sharded = should_shard(self.source, placement.dtype, memory)
        require(
            not (is_sharded and self.source.is_quantised),
            f"{self.source.name} is quantised and cannot be sharded. Set target.shard=false, or give its 16-bit form.",
        )
        return placement.sharded(process_group) if is_sharded else placement

    @cached_property
    def target(self) -> ModelRunner:
        placement = self.placement
        needed = weight_bytes(self.source, placement.dtype)
        memory = device_bytes(placement.device, self.process_group.local_size)
        # On a CPU, the system would kill the process without a word.
        require(
            placement.sharded_over or needed < memory,
            f"{self.source.name} needs {needed / 1e9:.1f} GB in {self.dtype}, and {placement.device} has "
            f"{memory / 1e9:.1f} GB. Use a quantised or smaller target, target.dtype=bfloat16, or several ranks with "
            "target.shard=true.",
        )
        spread = f", {'sharded over' if placement.sharded_over else 'whole on each of'} {self.process_group.size} ranks"
        log.info(
            "Loading %s on %s in %s%s%s; linear layers: %s.",
            self.source.name,
            placement.device,
            self.dtype,
            " around its own quantised layers" if self.source.is_quantised else "",
            spread if self.process_group.size > 1 else "",
            placement.linear,
        )
        target = ModelRunner.load(self.source, placement)
        scope = " in the decoder, and stock in generate and training" if target.layer_path.name == "compiled" else ""
        log.info("Decoder layers: %s%s.", target.layer_path, scope)
        release_memory()
        return target

    def unload_target(self) -> None:
        """It is loaded again if a stage asks for it."""
        self.__dict__.pop("target", None)
        release_memory()

    @property
    def dtype(self) -> str:
        return str(self.placement.dtype).removeprefix("torch.")

    @property
    def corpus(self) -> Corpus | None:
        return Corpus(self.corpus_folder) if Corpus.exists(self.corpus_folder) else None

    @cached_property
    def start(self) -> StoredDrafter | None:
        """What train.warm_start names."""
        if not (location := self.config.train.warm_start):
            return None
        stored = StoredDrafter.find(location)
        require(
            (stored.folder / MANIFEST).exists(),
            f"train.warm_start={location} is no checkpoint or export of specalign's. Give a published drafter to "
            "stage=import first, and a language model as draft.model.",
        )
        if stored.export and ADAPTER in stored.export.layouts:
            locate(location, hub_revision(stored.folder), subfolder=ADAPTER)
        return stored

    def start_of(self, method: str) -> StoredDrafter | None:
        return self.start if self.start and self.start.method == method else None

    @cached_property
    def eval_prompts(self) -> list[Prompt]:
        """Every prompt of eval.path; none if it is not set."""
        settings = self.config.eval
        if not settings.reading:
            require(settings.thinking is None, "eval.thinking needs eval.path. Held-out rows keep data.thinking.")
            return []
        trained = self.config.data.thinking
        if settings.thinking not in (None, trained):
            log.warning(
                "eval.thinking is %s and data.thinking is %s. A drafter is accepted less in a mode that it was not "
                "trained in.",
                settings.thinking,
                "unset" if trained is None else trained,
            )
        return read_prompts(settings.reading, self.encoder(trained if settings.thinking is None else settings.thinking))

    def encoder(self, thinking: bool | None) -> PromptEncoder:
        tokenizer = self.source.tokenizer
        require(
            thinking is None or "thinking" in str(tokenizer.chat_template),
            f"The chat template of {self.source.name} has no switch for thinking. Leave data.thinking and "
            "eval.thinking unset.",
        )
        return PromptEncoder(tokenizer, self.context_length, self.source.stop_ids, thinking)

    def sampling(self, settings: SamplingSettings) -> SamplingParams:
        return SamplingParams(
            settings.temperature, settings.top_k, settings.top_p, default_repetition_penalty(self.source)
        )

    def tracker(self, name: str, recipe: Recipe | None = None) -> Tracker:
        # An unfinished stage finds its wandb run again by a digest of this.
        work = None if recipe is None else with_version_1_keys(recipe)
        enabled = self.config.tracker == "wandb" and self.process_group.is_main
        return Tracker(enabled, self.folder, name, asdict(self.config), work)

    def lock(self, output: str) -> Lock:
        return Lock(self.folder / ".locks" / output)

    def show(self, text: str) -> None:
        if self.process_group.is_main:
            print(text)

    def can_reuse(self, what: str, stored: dict[str, Any], wanted: dict[str, Any], other_place: str) -> bool:
        """Whether finished work was made the same way. If not, only overwrite=true lets the command go on."""
        changes = changed_inputs(stored, wanted)
        if changes:
            difference = f"{what} was made with other inputs:{describe_changes(changes)}"
            require(self.config.overwrite, f"{difference}\nUse another {other_place}, or overwrite=true to replace it.")
            log.info("%s\nIt will be replaced.", difference)
        return not changes
