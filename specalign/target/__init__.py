"""Finds, loads and runs a transformers model, which is the target or a draft model.

`ModelSource` describes the model's files. `TargetHead` holds its embedding and LM head. `ModelRunner` runs its layers
over a KV cache, and returns logits and hidden states.
"""
