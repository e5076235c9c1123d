"""Gives the stages of one command their config, their folders and the models that they share."""

import logging
import time
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from specalign.config.remembered import corpus_folder
from specalign.config.schema import Config, SamplingSettings
from specalign.data.corpus import Corpus
from specalign.data.prompts import Prompt, read_prompts
from specalign.data.recipe import Recipe, with_version_1_keys
from specalign.data.tokenization import PromptEncoder
from specalign.decoding.defaults import default_repetition_penalty, warn_about_defaults
from specalign.decoding.sampling import SamplingParams
from specalign.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from specalign.drafters.formats.manifest import ADAPTER, MANIFEST
from specalign.drafters.stored import StoredDrafter
from specalign.engines.vllm.service import VllmService
from specalign.target.architecture import context_length
from specalign.target.hub import hub_revision, locate
from specalign.target.layer_kinds import require_rewindable, require_text_generator
from specalign.target.layerless import LayerlessTarget
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.target.template_switches import checked_switches
from specalign.training.tracking import Tracker
from specalign.utils.errors import UserError, require
from specalign.utils.locks import Lock
from specalign.utils.memory import release_memory
from specalign.utils.stopwatch import Stopwatch
from specalign.workspace.derived_draft import specify_draft_model
from specalign.workspace.locking import output_lock
from specalign.workspace.target_loading import choose_placement, dtype_name, load_target

log = logging.getLogger(__name__)


class Run:
    """Holds one command's view of a run folder.

    The constructor finds and checks the models, but loads no weights and writes nothing to the folder. `source` is the
    target's config and tokenizer. `target` is the loaded model, which is loaded when a stage first asks for it.
    """

    def __init__(self, config: Config, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.config = config
        self.process_group = process_group
        self.stopwatch = Stopwatch()  # of the stages that had work to do
        self._load_seconds: list[float] = []

        self.folder = Path(config.run_dir).expanduser()
        self.corpus_folder = corpus_folder(config.run_dir, config.corpus.path)
        self.checkpoints_folder = self.folder / "checkpoints"
        self.exports_folder = self.folder / "export"
        self.report_file = self.folder / "report.json"
        self.page_file = self.folder / "report.html"
        require(not self.folder.is_file(), f"run_dir={self.folder} is a file. Give a folder.")
        require(
            not self.folder.resolve().is_relative_to(self.corpus_folder.resolve()),
            f"corpus.path={self.corpus_folder} is or contains run_dir. Give the corpus a folder of its own.",
        )

        self.source = _find_target(config)
        self.context_length = context_length(self.source.text_config)
        self.draft_spec = specify_draft_model(config, self.source)

    # The models.

    @cached_property
    def placement(self) -> Placement:
        """The target's device, dtype and kernels. Every rank must take part in the first access."""
        placement = choose_placement(self.source, self.config.target, self.process_group)
        return replace(placement, compresses_drafters=self.config.compresses_drafters)

    @property
    def dtype(self) -> str:
        return dtype_name(self.placement)

    @cached_property
    def target(self) -> ModelRunner:
        started = time.perf_counter()
        target = load_target(self.source, self.placement, self.process_group)
        self._load_seconds.append(time.perf_counter() - started)
        return target

    @property
    def load_seconds(self) -> list[float]:
        """The time that each loading of the target has taken so far, here or in vLLM."""
        return self._load_seconds + (self.vllm.start_seconds if "vllm" in self.__dict__ else [])

    @property
    def is_target_loaded(self) -> bool:
        return "target" in self.__dict__

    @cached_property
    def layerless_target(self) -> LayerlessTarget:
        log.info("Loading only the embedding, final norm and LM head of %s, in %s.", self.source.name, self.dtype)
        return LayerlessTarget.load(self.source, self.placement)

    def unload_layerless_target(self) -> None:
        self.__dict__.pop("layerless_target", None)
        release_memory()

    @cached_property
    def vllm(self) -> VllmService:
        return VllmService(self.config.vllm, self.source, self.placement, self.process_group, self.folder / "vllm")

    def stop_vllm(self) -> None:
        """Stops this rank's server, if it has one. No other rank may still need it."""
        if "vllm" in self.__dict__:
            self.vllm.stop()

    def unload_target(self) -> None:
        """Frees the target's memory. It is loaded again if a stage asks for it."""
        self.__dict__.pop("target", None)
        release_memory()

    @cached_property
    def draft(self) -> ModelSource | None:
        """The draft model, if the config has one. Every rank must take part in the first access."""
        if not self.config.stage_spec.needs_weights:
            return self.draft_spec.model
        return self.draft_spec.materialise(self.folder, self.process_group)

    @cached_property
    def start(self) -> StoredDrafter | None:
        """The checkpoint or export that `train.warm_start` names."""
        location = self.config.train.warm_start
        if not location:
            return None

        stored = StoredDrafter.find(location)
        require(
            (stored.folder / MANIFEST).exists(),
            f"train.warm_start={location} is no checkpoint or export of specalign's. Give a published drafter to "
            "stage=import first, and a language model as draft.model.",
        )
        if stored.export and ADAPTER in stored.export.layouts:
            # Training continues from the export's LoRA adapter, whose subfolder has not been downloaded yet.
            locate(location, hub_revision(stored.folder), subfolder=ADAPTER)
        return stored

    def start_of(self, method: str) -> StoredDrafter | None:
        """Returns the warm start if it is a drafter of this method."""
        if self.start and self.start.method == method:
            return self.start
        return None

    # The data.

    @property
    def corpus(self) -> Corpus | None:
        """The finished corpus, if there is one. It is read afresh each time, since a command may replace it."""
        return Corpus(self.corpus_folder) if Corpus.exists(self.corpus_folder) else None

    @cached_property
    def eval_prompts(self) -> list[Prompt]:
        """Every prompt of `eval.path`, or none if that is not set."""
        settings = self.config.eval
        if not settings.dataset_spec:
            require(
                settings.thinking is None and not settings.template_kwargs,
                "eval.thinking and eval.template_kwargs need eval.path. Held-out rows keep the switches of data.",
            )
            return []

        data = self.config.data
        thinking = data.thinking if settings.thinking is None else settings.thinking
        corpus_switches = self.encoder.switches
        encoder = self._encoder("eval", thinking, data.template_kwargs | settings.template_kwargs)
        if encoder.switches != corpus_switches:
            log.warning(
                "The template's switches are %s for eval.path, and %s for the corpus. A drafter is accepted less in a "
                "mode that it was not trained in.",
                encoder.switches,
                corpus_switches or "unset",
            )
        return read_prompts(settings.dataset_spec, encoder)

    @cached_property
    def eval_keys(self) -> set[str]:
        return {prompt.key for prompt in self.eval_prompts}

    @cached_property
    def encoder(self) -> PromptEncoder:
        """Applies the target's chat template, with the switches of the section `data`."""
        return self._encoder("data", self.config.data.thinking, self.config.data.template_kwargs)

    def _encoder(self, section: str, thinking: bool | None, template_kwargs: dict[str, Any]) -> PromptEncoder:
        source = self.source
        return PromptEncoder(
            source.tokenizer,
            self.context_length,
            source.stop_ids,
            switches=checked_switches(source.tokenizer, thinking, template_kwargs, prefix=f"{section}."),
            # An adapter may have added tokens.
            num_embeddings=max(source.text_config.vocab_size, len(source.tokenizer) if source.adapter else 0),
            section=section,
        )

    def sampling(self, settings: SamplingSettings) -> SamplingParams:
        """Returns these sampling settings together with the repetition penalty that the target ships with."""
        return SamplingParams(
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            repetition_penalty=default_repetition_penalty(self.source),
        )

    # The outputs.

    def tracker(self, name: str, recipe: Recipe | None = None) -> Tracker:
        """Opens a wandb run on rank 0. A stage that resumes with the same recipe continues the same wandb run."""
        # The wandb run is found again by a digest of the recipe, which must not change with the format version.
        work = None if recipe is None else with_version_1_keys(recipe)
        is_enabled = self.config.tracker == "wandb" and self.process_group.is_main
        return Tracker(is_enabled, self.folder, name, asdict(self.config), work)

    def lock(self, output: str) -> Lock:
        """Returns the lock of one of the run's outputs, not yet acquired."""
        return output_lock(self.folder, output)

    def show(self, text: str) -> None:
        """Prints to stdout, on rank 0 only."""
        if self.process_group.is_main:
            print(text)


def _find_target(config: Config) -> ModelSource:
    settings = config.target
    if not settings.model:
        raise UserError("target.model is empty. Give a Hub id or a folder.")

    source = ModelSource.find(
        settings.model,
        settings.revision,
        trust_remote_code=settings.trust_remote_code,
        with_weights=config.stage_spec.needs_weights,
    )
    require_text_generator(source.name, source.config)
    if not settings.runs_in_vllm:
        require_rewindable(source.name, source.config, remedy="If vLLM serves it, use target.engine=vllm.")
    warn_about_defaults(source)
    return source
