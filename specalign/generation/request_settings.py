"""Gives each prompt its seed and its length limit, which are the same whoever generates the answer."""

from specalign.data.prompts import Prompt
from specalign.utils.digests import derive_seed
from specalign.workspace.run import Run


def request_seed(run: Run, prompt: Prompt) -> int:
    """Returns a seed for this prompt alone, so that its answer does not depend on the order of the requests."""
    return derive_seed(run.config.seed, prompt.row_id)


def max_answer_length(run: Run, prompt: Prompt) -> int:
    """Returns `generate.max_new_tokens`, or fewer if the prompt leaves less of the target's context."""
    return min(run.config.generate.max_new_tokens, run.context_length - len(prompt.token_ids))
