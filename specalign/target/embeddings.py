"""Reads and resizes a model's token embeddings."""

from typing import Any

import torch
from safetensors import safe_open

from specalign.target.source import ModelSource


def read_embedding(source: ModelSource) -> torch.Tensor | None:
    """Reads the embedding matrix [vocabulary, width] from the model's files, without loading the model.

    Returns None if the tensor has an unusual name, or if the model has an adapter, which may change it.
    """
    if source.adapter:
        return None

    for path in sorted(source.folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in list(file.keys()):
                if not name.endswith("embed_tokens.weight"):
                    continue
                num_rows = file.get_slice(name).get_shape()[0]
                if num_rows == source.text_config.vocab_size:
                    return file.get_tensor(name)
    return None


@torch.no_grad()
def resize_vocabulary(model: Any, rows: int, num_known: int) -> None:
    """Resizes the embedding and the LM head to `rows` tokens, in place.

    Each new row is the mean of the first `num_known` rows, and not random, so the result is the same on every load.
    """
    num_old_rows = model.get_input_embeddings().num_embeddings
    num_averaged = min(num_known, num_old_rows)

    # transformers fills the new rows at random, which must not advance the global generator.
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)

    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in module.parameters():
            parameter[num_old_rows:] = parameter[:num_averaged].mean(0)
