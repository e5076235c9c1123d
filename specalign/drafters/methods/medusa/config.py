"""Makes and checks Medusa's config.json, in the layout that vLLM reads."""

from pathlib import Path
from typing import Any

from specalign.drafters.common.weight_loading import require_target_shape
from specalign.drafters.formats.portable import serving_dtype
from specalign.target.head import TargetHead

TOP_K = 10  # a tree takes at most this many candidates from each head
# The key of a table [heads, TOP_K]: how often each head's candidate of each rank is the target's token.
ACCURACIES_KEY = "head_accuracies"


def make_config(
    target: TargetHead, *, draft_vocab_size: int, num_heads: int, num_layers: int, shares_lm_head: bool
) -> dict[str, Any]:
    """Returns the config of heads with these sizes. Validation adds the accuracies later."""
    return {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
        "truncated_vocab_size": draft_vocab_size,
        "num_heads": num_heads,
        "num_hidden_layers": num_layers,
        "medusa_fc_bias": True,
        "original_lm_head": shares_lm_head,
        "dtype": serving_dtype(target.source),
    }


def require_matching_target(folder: Path, config: dict[str, Any], vocab_size: int, hidden_size: int) -> None:
    """Raises unless the heads were trained for a target whose LM head has these sizes."""
    actual = {"hidden_size": hidden_size, "vocab_size": vocab_size}
    trained = {key: config[key] for key in actual}
    require_target_shape(folder, trained, actual)
