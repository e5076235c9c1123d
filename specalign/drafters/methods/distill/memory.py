"""Estimates the memory of a draft model and its adapter from configs alone."""

from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.methods.distill.config import linear_layer_shapes, matches_module
from specalign.drafters.methods.distill.settings import Settings
from specalign.target.sizes import count_weights
from specalign.target.source import ModelSource


def count_weights_and_activations(settings: Settings, draft: ModelSource, vocab_size: int) -> MemoryEstimate:
    """Counts the weights, and roughly the activations that each training token keeps."""
    adapter_weights = 0
    activations = 0
    for path, shape in linear_layer_shapes(draft).items():
        input_and_output_size = sum(shape)
        # Each linear layer's input and output are kept for the backward pass, and little else.
        activations += input_and_output_size
        if any(matches_module(path, name) for name in settings.modules):
            adapter_weights += settings.rank * input_and_output_size

    # Gradient checkpointing still keeps every decoder layer's input, and the activations of one layer at a time.
    num_layers = draft.text_config.num_hidden_layers
    checkpointed_activations = num_layers * draft.text_config.hidden_size + activations // num_layers

    base_weights = count_weights(draft).total
    return MemoryEstimate(
        trained=adapter_weights,
        held=base_weights + adapter_weights,
        saved=adapter_weights,
        exported=base_weights + 2 * adapter_weights,  # the merged model, and the adapter in fp32
        other_layouts=base_weights,  # GGUF
        vocab_size=vocab_size,
        activations=activations,
        recomputable=activations - checkpointed_activations,
    )
