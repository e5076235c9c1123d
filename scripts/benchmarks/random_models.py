"""Builds targets and untrained drafters with random weights. It downloads nothing, and needs no Hydra or tokenizer."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig

from specalign.data.batches import make_batch
from specalign.data.example import Example
from specalign.data.hidden_state_source import HiddenStateSource, ModelHiddenStates
from specalign.data.splits import TRAIN
from specalign.decoding.proposer import Proposer
from specalign.drafters.build_context import BuildContext
from specalign.drafters.module import DrafterModule
from specalign.drafters.registry import get_method, settings_class
from specalign.target.placement import Placement
from specalign.target.runner import ModelRunner
from specalign.target.source import ModelSource
from specalign.training.loop import Trainer
from specalign.training.settings import TrainSettings
from specalign.utils.paths import bundled

_CONTEXT_LENGTH = 131072


@dataclass(frozen=True)
class ModelSize:
    """Holds the arguments of `LlamaConfig` that differ between the models."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    vocab_size: int = 128256
    num_attention_heads: int = 32
    num_key_value_heads: int = 8

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


# Llama-3.1-8B, Llama-3.2-1B, and a model for tests.
MODEL_SIZES = {
    "8b": ModelSize(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
    "1b": ModelSize(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16),
    "tiny": ModelSize(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=4,
        vocab_size=300,
        num_attention_heads=4,
        num_key_value_heads=2,
    ),
}


def make_random_model(folder: Path, size_name: str, device: str, layer_kernel: str, seed: int = 0) -> ModelRunner:
    """Creates a Llama with random weights on the device. Only its config is written to `folder`."""
    config = LlamaConfig(**asdict(MODEL_SIZES[size_name]), max_position_embeddings=_CONTEXT_LENGTH, dtype="bfloat16")
    config.save_pretrained(folder / size_name)
    source = ModelSource(size_name, folder / size_name)
    placement = Placement.choose(source, device, linear="stock", layers=layer_kernel)

    torch.manual_seed(seed)
    with placement.device:
        model = AutoModelForCausalLM.from_config(source.config, dtype=placement.dtype)
    model.eval().requires_grad_(False)

    # As in a trained model, each layer changes the hidden state only a little, so rounding does not grow with depth.
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight *= 1e-3
        layer.mlp.down_proj.weight *= 1e-3
    return ModelRunner.for_inference(model, source, placement)


def random_prompts(target: ModelRunner, lengths: Sequence[int]) -> list[list[int]]:
    """Returns a prompt of each length. They are the same in every call."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(target.vocab_size, (length,), generator=generator).tolist() for length in lengths]


def random_examples(target: ModelRunner, count: int, prompt_length: int, answer_length: int) -> list[Example]:
    loss_mask = [0] * prompt_length + [1] * answer_length
    return [
        Example(row_id=index, split=TRAIN, category="", input_ids=text, loss_mask=loss_mask, finish_reason="length")
        for index, text in enumerate(random_prompts(target, [len(loss_mask)] * count))
    ]


def read_defaults(path: str) -> dict[str, Any]:
    """Reads a file of default settings, given its path within conf/."""
    return yaml.safe_load((bundled("conf") / path).read_text())


def make_untrained_drafter(method_name: str, target: ModelRunner, **options: Any) -> DrafterModule:
    """Builds a drafter that reads hidden states, as training does. `options` override the method's defaults."""
    settings = settings_class(method_name)(**(read_defaults(f"method/{method_name}.yaml") | options))
    examples = random_examples(target, count=2, prompt_length=8, answer_length=24)
    context = BuildContext(
        target=target.head,
        draft=None,
        ranking=torch.arange(target.vocab_size),
        sample=partial(make_batch, examples, source=ModelHiddenStates(target)),
    )

    torch.manual_seed(0)
    return get_method(method_name).build(settings, context)


def make_trainer(
    method_name: str, module: DrafterModule, target: ModelRunner, source: HiddenStateSource, **options: Any
) -> Trainer:
    """Builds the drafter's trainer. `options` override the defaults of `train`."""
    return Trainer(
        method=get_method(method_name),
        module=module,
        target=target.head,
        source=source,
        settings=TrainSettings(**(read_defaults("train/default.yaml") | options)),
        ranking=torch.arange(target.vocab_size),
    )


def save_and_load(method_name: str, module: DrafterModule, target: ModelRunner, folder: Path) -> Proposer:
    """Saves a drafter in a new `folder`, and loads it for decoding, as a checkpoint is."""
    method = get_method(method_name)
    folder.mkdir()
    method.save(module, folder)
    return method.load_proposer(folder, target)
