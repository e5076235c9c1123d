"""Grows a drafter's recipe with the target and the data, for a budget.

Only the settings below `MEDIUM_CORPUS` tokens rest on runs of specalign, on targets up to 960 wide. The others follow
the EAGLE-3, Medusa and DSpark papers.
"""

from typing import Any

from specalign.target.architecture import layer_sizes
from specalign.target.source import ModelSource

# In answer tokens.
SMALL_CORPUS = 100_000
MEDIUM_CORPUS = 5_000_000
LARGE_CORPUS = 50_000_000

_TUNED_WIDTH = 960  # of the target on which the default learning rates were chosen


def learning_rate_for(default: float, target: ModelSource) -> float:
    """Lowers a default learning rate in proportion to the target's width, as Adam needs for wider matrices."""
    return float(f"{default * min(1, _TUNED_WIDTH / target.text_config.hidden_size):.2g}")


def draft_vocab_size_for(num_tokens: float) -> int:
    """A small corpus has too few distinct tokens to rank more, and a smaller head drafts faster."""
    if num_tokens < SMALL_CORPUS:
        return 8192
    return 16384 if num_tokens < MEDIUM_CORPUS else 32000


def layer_settings_for(target: ModelSource, num_tokens: float) -> dict[str, Any]:
    """Gives a decoder layer the target's sizes, once there is the data to train them."""
    if num_tokens < MEDIUM_CORPUS:
        return {}
    config = target.text_config
    # One expert of an MoE target may be narrower than the default.
    mlp_width = max(layer_sizes(config, config.hidden_size)["intermediate_size"], config.hidden_size)
    return {"mlp_width": mlp_width, "grouped_attention": num_tokens >= LARGE_CORPUS}
