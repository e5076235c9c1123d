"""Estimates an EAGLE drafter's memory from configs alone."""

from typing import Any

from specalign.drafters.common.layer_config import chosen_sizes
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.methods.eagle.config import choose_aux_layer_ids
from specalign.drafters.methods.eagle.settings import Settings


def count_weights_and_activations(settings: Settings, target_config: Any) -> MemoryEstimate:
    """Counts the weight matrices, and roughly the activations that each training token keeps."""
    hidden_size = target_config.hidden_size
    sizes = chosen_sizes(settings, target_config, hidden_size)
    query_size = sizes["num_attention_heads"] * sizes["head_dim"]
    key_size = sizes["num_key_value_heads"] * sizes["head_dim"]
    mlp_size = sizes["intermediate_size"]

    is_eagle3 = settings.variant == "eagle3"
    if is_eagle3:
        fc_input_size = len(choose_aux_layer_ids(settings, target_config)) * hidden_size
        attention_input_size = 2 * hidden_size
        draft_vocab_size = min(settings.vocab_size or target_config.vocab_size, target_config.vocab_size)
        lm_head_weights = draft_vocab_size * hidden_size
        num_steps = settings.unroll_steps
    else:
        fc_input_size = 2 * hidden_size
        attention_input_size = hidden_size
        draft_vocab_size = target_config.vocab_size
        lm_head_weights = 0  # it uses the target's
        num_steps = 1

    fc_weights = fc_input_size * hidden_size
    attention_weights = attention_input_size * (query_size + 2 * key_size) + query_size * hidden_size
    mlp_weights = 3 * hidden_size * mlp_size
    body_weights = fc_weights + attention_weights + mlp_weights
    all_weights = body_weights + lm_head_weights

    if is_eagle3:
        # The GGUF file is one copy. The speculators layout is another, and also holds the embedding.
        embedding_weights = target_config.vocab_size * hidden_size
        layout_weights = 2 * all_weights + embedding_weights
    else:
        layout_weights = all_weights  # SGLang's copy

    mlp_activations = 4 * mlp_size
    step_activations = 12 * hidden_size + 6 * query_size + mlp_activations
    return MemoryEstimate(
        trained=all_weights if settings.train_head else body_weights,
        held=all_weights,
        saved=all_weights,
        exported=all_weights,
        other_layouts=layout_weights,
        vocab_size=draft_vocab_size,
        activations=2 * fc_input_size + num_steps * step_activations,
        recomputable=num_steps * mlp_activations,
        hidden_matrices=body_weights,
        training_passes=num_steps,
    )
