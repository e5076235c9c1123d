"""A drafter's size, from which memory, disk and time are planned."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryEstimate:
    """Counts a drafter's weights and activations from configs alone. The unit is tensor elements, not bytes."""

    trained: int  # weights that get a gradient
    held: int  # weights in memory during training, both trained and frozen
    saved: int  # weights in a checkpoint
    exported: int  # weights in an export's main layout
    other_layouts: int  # weights in the layouts that `Method.write_layouts` adds to an export, at most
    vocab_size: int  # logits that the drafter computes for each token
    activations: int  # activations kept for the backward pass, for each token
    recomputable: int  # the part of `activations` that gradient checkpointing drops
    hidden_matrices: int = 0  # the part of `trained` that Muon may train

    # For estimates of time.
    training_passes: int = 1  # how often training runs its weights for each token
    drafts_in_one_pass: bool = False  # or else in one pass for each drafted token
