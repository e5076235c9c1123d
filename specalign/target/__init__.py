"""A transformers model behind a small interface: logits, features and a KV cache."""
