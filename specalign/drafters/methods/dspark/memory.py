"""Estimates a block drafter's memory from configs alone."""

from typing import Any

from specalign.drafters.common.layer_config import chosen_sizes
from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.methods.dspark.config import choose_aux_layer_ids
from specalign.drafters.methods.dspark.settings import Settings


def count_weights_and_activations(settings: Settings, target_config: Any) -> MemoryEstimate:
    """Counts the weight matrices, and roughly the activations that each training token keeps."""
    hidden_size = target_config.hidden_size
    vocab_size = target_config.vocab_size
    draft_vocab_size = min(settings.vocab_size or vocab_size, vocab_size)

    sizes = chosen_sizes(settings, target_config, hidden_size)
    query_size = sizes["num_attention_heads"] * sizes["head_dim"]
    key_size = sizes["num_key_value_heads"] * sizes["head_dim"]
    mlp_size = sizes["intermediate_size"]
    fc_input_size = len(choose_aux_layer_ids(settings, target_config)) * hidden_size

    fc_weights = fc_input_size * hidden_size
    layer_weights = hidden_size * (2 * query_size + 2 * key_size + 3 * mlp_size)
    hidden_matrices = fc_weights + settings.num_layers * layer_weights
    trained_weights = hidden_matrices
    if settings.variant == "dspark":
        trained_weights += settings.markov_rank * (vocab_size + draft_vocab_size)

    convolution_activations = 0
    selector_activations = 0
    if settings.variant == "dflash2":
        num_kernels = 4 * settings.conv_kernel_size  # for each tap: the input and the output of two sublayers
        convolution_weights = num_kernels * hidden_size * (1 + hidden_size // settings.conv_group_size)
        trained_weights += settings.num_layers * convolution_weights
        trained_weights += settings.selector_rank * (2 * vocab_size + hidden_size)
        convolution_activations = 2 * num_kernels * hidden_size
        selector_activations = settings.block_size * settings.selector_rank * (settings.selector_top_k + 3)

    # With the whole vocabulary, the drafter uses the target's LM head and stores none.
    lm_head_weights = draft_vocab_size * hidden_size if draft_vocab_size < vocab_size else 0
    all_weights = trained_weights + lm_head_weights

    # Each training token anchors a block, and each of its slots passes through every layer.
    num_layer_passes = settings.num_layers * settings.block_size
    mlp_activations = 4 * mlp_size
    layer_activations = 8 * hidden_size + 6 * query_size + 6 * key_size + mlp_activations + convolution_activations
    return MemoryEstimate(
        trained=trained_weights,
        held=all_weights,
        saved=all_weights,
        exported=all_weights,
        other_layouts=2 * all_weights,  # speculators and GGUF
        vocab_size=draft_vocab_size,
        activations=2 * fc_input_size + num_layer_passes * layer_activations + selector_activations,
        recomputable=num_layer_passes * mlp_activations,
        hidden_matrices=hidden_matrices,
        training_passes=settings.block_size,
        drafts_in_one_pass=True,
    )
