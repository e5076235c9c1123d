"""Opens what the trainers of one command read: the corpus's examples, the target's head and its hidden states."""

import logging
from collections.abc import Sequence

from specalign.data.batches import layer_ids_to_read
from specalign.data.corpus import HIDDEN_STATES_FOLDER, Corpus
from specalign.data.hidden_state_source import (
    HiddenStateSource,
    ModelHiddenStates,
    StoredHiddenStates,
    UnloadedModelHiddenStates,
)
from specalign.data.hidden_state_store import HiddenStateStore
from specalign.data.splits import TRAIN, VALIDATION
from specalign.data.table import ExampleTable
from specalign.engines.vllm.hidden_states import (
    NUM_CHECKED_TEXTS,
    HiddenStateClient,
    VllmHiddenStates,
    check_hidden_states,
)
from specalign.engines.vllm.service import Purpose
from specalign.target.head import TargetHead
from specalign.utils.errors import UserError
from specalign.workspace.run import Run

log = logging.getLogger(__name__)


class TrainingInputs:
    """Serves drafters that between them read `aux_layer_ids`. Every rank must construct it."""

    def __init__(self, run: Run, aux_layer_ids: Sequence[int]) -> None:
        self._run = run
        self.layer_ids = layer_ids_to_read(aux_layer_ids)
        self.corpus = Corpus(run.corpus_folder)
        self._store = HiddenStateStore(self.corpus.folder / HIDDEN_STATES_FOLDER)

        # Rank 0 reads first, because the first reader writes the corpus's memory-mapped file.
        run.process_group.on_main(lambda: len(self.corpus.examples(TRAIN)))
        settings = run.config.train
        self.examples = self.corpus.examples(TRAIN).usable(settings.max_length).fraction(settings.data_fraction)
        self.validation_examples = self.corpus.held_out(VALIDATION).usable(settings.max_length)

        self.is_all_stored = all(
            self._store.has(examples.row_ids(), self.layer_ids).all()
            for examples in (self.examples, self.validation_examples)
        )
        self.head, fallback = self._from_vllm() if run.config.target.runs_in_vllm else self._from_transformers()
        self.hidden_states = StoredHiddenStates(self._store, fallback)

        # Finding this may run the target, so it is done now, while the ranks of a sharded one run the same passes.
        _ = self.head.logit_transform

    @property
    def longest(self) -> int:
        return max(self.examples.longest(), self.validation_examples.longest())

    def num_stored(self, examples: ExampleTable, aux_layer_ids: Sequence[int]) -> int:
        return int(self._store.has(examples.row_ids(), layer_ids_to_read(aux_layer_ids)).sum())

    def close(self) -> None:
        self.hidden_states.close()

    def _from_transformers(self) -> tuple[TargetHead, HiddenStateSource]:
        """Leaves the target's layers on disk if every state is stored. They are loaded if one turns out damaged."""
        run = self._run
        # An adapter is merged into the whole model, and the ranks can load a sharded one only together.
        needs_whole_model = run.source.adapter or run.placement.sharded_over or run.source.is_quantised
        if self.is_all_stored and not run.is_target_loaded and not needs_whole_model:
            try:
                return run.layerless_target.head, UnloadedModelHiddenStates(lambda: run.target, run.placement)
            except UserError as reason:
                log.info("The whole target is loaded after all: %s", reason)
        return run.target.head, ModelHiddenStates(run.target)

    def _from_vllm(self) -> tuple[TargetHead, HiddenStateSource]:
        run = self._run
        settings = run.config.vllm
        target = run.layerless_target
        endpoint = run.vllm.provide(Purpose.TRAIN, self.layer_ids, num_tokens=self.longest)
        client = HiddenStateClient(endpoint, settings, run.source)

        with endpoint.explaining_failure():
            texts = [example.input_ids[:-1] for example in self.examples[:NUM_CHECKED_TEXTS]]
            check_hidden_states(client, target, texts, self.layer_ids)
        return target.head, VllmHiddenStates(client, target, settings.concurrency)
