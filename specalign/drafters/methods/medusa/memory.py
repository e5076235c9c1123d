"""Estimates the memory of Medusa heads from configs alone."""

from typing import Any

from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.methods.medusa.settings import Settings


def count_weights_and_activations(settings: Settings, target_config: Any) -> MemoryEstimate:
    """Counts the weights, and roughly the activations that each training token keeps."""
    hidden_size = target_config.hidden_size
    vocab_size = target_config.vocab_size
    draft_vocab_size = min(settings.vocab_size or vocab_size, vocab_size)
    num_residual_layers = settings.num_heads * settings.num_layers

    block_weights = num_residual_layers * hidden_size * (hidden_size + 1)
    num_lm_heads = settings.num_heads if settings.own_projections else 1
    all_weights = block_weights + num_lm_heads * draft_vocab_size * hidden_size

    # The original layout has a full-vocabulary LM head for each head. Unshared LM heads may need the same for vLLM.
    layout_weights = block_weights + settings.num_heads * vocab_size * hidden_size
    num_layouts = 2 if settings.own_projections else 1

    block_activations = 2 * num_residual_layers * hidden_size
    input_and_output_activations = 3 * settings.num_heads * hidden_size
    return MemoryEstimate(
        trained=all_weights if settings.own_projections else block_weights,
        held=all_weights,
        saved=all_weights,
        exported=all_weights,
        other_layouts=num_layouts * layout_weights,
        vocab_size=draft_vocab_size,
        activations=block_activations + input_and_output_activations,
        recomputable=block_activations,
        drafts_in_one_pass=True,
    )
