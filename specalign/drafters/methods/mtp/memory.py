"""Estimates an MTP head's memory from the target's config and file sizes."""

from specalign.drafters.memory_estimate import MemoryEstimate
from specalign.drafters.methods.mtp.layout import HeadLayout
from specalign.drafters.methods.mtp.model import HeadWeights
from specalign.drafters.methods.mtp.settings import Settings
from specalign.target.architecture import layer_sizes
from specalign.target.placement import stored_dtype
from specalign.target.source import ModelSource
from specalign.target.weight_files import stored_tensors


def count_weights_and_activations(settings: Settings, target: ModelSource, layout: HeadLayout) -> MemoryEstimate:
    """Counts the weights, and roughly the activations that each training token keeps."""
    module = HeadWeights(target)
    all_weights = sum(weight.numel() for weight in module.parameters())
    frozen_weights = 0 if settings.train_experts else sum(weight.numel() for weight in module.routed_experts())

    config = target.text_config
    sizes = layer_sizes(config, config.hidden_size)
    query_size = sizes["num_attention_heads"] * sizes["head_dim"]
    mlp_size = sizes["intermediate_size"]
    if module.routed_experts():
        # The last expert is the shared one.
        mlp_size = config.moe_intermediate_size * (config.num_experts_per_tok + 1)

    # An export rewrites each shard that has a tensor of the head.
    stored = stored_tensors(target.folder)
    shards = {stored[name].path for name in layout.names_among(stored)}
    in_shards = sum(path.stat().st_size for path in shards) // stored_dtype(target).itemsize

    mlp_activations = 4 * mlp_size
    return MemoryEstimate(
        trained=all_weights - frozen_weights,
        held=all_weights,
        saved=all_weights * stored_dtype(target).itemsize // 4,  # a checkpoint is in the stored dtype, and not fp32
        exported=max(all_weights, in_shards),
        other_layouts=0,
        vocab_size=config.vocab_size,
        activations=settings.unroll_steps * (14 * config.hidden_size + 8 * query_size + mlp_activations),
        recomputable=settings.unroll_steps * mlp_activations,
        training_passes=settings.unroll_steps,
    )
