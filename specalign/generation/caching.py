"""Chooses the examples whose hidden states are stored while their answers are generated, and stores them."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from specalign.data.hidden_state_store import HiddenStateWriter, record_bytes
from specalign.data.journal import JournalEntry
from specalign.data.prompt_table import PromptTable
from specalign.data.prompts import Prompt
from specalign.generation.partial_corpus import GenerationPlan
from specalign.target.hidden_states import HiddenStates
from specalign.target.sizes import head_shape
from specalign.workspace.run import Run


class HiddenStateCaching:
    """Stores the plan's layers for as many of the `candidates` as its budget allows, longest prompt first."""

    def __init__(self, run: Run, plan: GenerationPlan, folder: Path, candidates: PromptTable) -> None:
        self._row_ids = _row_ids_within_budget(run, plan, candidates)
        self._writer = HiddenStateWriter(folder)
        self.layer_ids = plan.taps if len(self._row_ids) else []

    def layer_ids_for(self, prompt: Prompt) -> list[int]:
        """Returns the layers to store for this prompt, which may be none."""
        position = np.searchsorted(self._row_ids, prompt.row_id)
        return self.layer_ids if prompt.row_id in self._row_ids[position : position + 1] else []

    def store(self, entry: JournalEntry, hidden_states: HiddenStates) -> None:
        # The answer's last token was never an input, so it has no states.
        self._writer.append(entry.row_id, entry.prompt_ids + entry.answer_ids[:-1], hidden_states)


def _row_ids_within_budget(run: Run, plan: GenerationPlan, candidates: PromptTable) -> NDArray:
    """Returns the chosen row ids, in ascending order.

    Every answer is assumed to reach its length limit, so that the choice can be made before any is generated.
    """
    _, head_width = head_shape(run.source)
    width = max(head_width, run.source.text_config.hidden_size)

    prompt_lengths = candidates.prompt_lengths()
    longest_first = np.argsort(-prompt_lengths, kind="stable")
    num_tokens = (prompt_lengths[longest_first] + run.config.generate.max_new_tokens).clip(max=run.context_length)

    bytes_so_far = np.cumsum(len(plan.taps) * record_bytes(num_tokens, width, run.placement.dtype))
    return np.sort(candidates.row_ids()[longest_first][bytes_so_far <= plan.cache_bytes])
