"""Loads a drafter with vLLM's parsers and weight loader, and runs one forward pass. It needs vLLM's own environment.

It runs without a GPU, and so without vLLM's compiled kernels: attention and linear layers are PyTorch's.
Arguments: a safetensors file of inputs, a file for the results, and the arguments of `vllm serve`.
"""

# ruff: noqa: E402  (vLLM chooses its platform while it is imported)

import json
import os
import sys
import tempfile

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
}

import torch
import torch.nn.functional as F
import vllm.platforms
from safetensors.torch import load_file, save_file
from vllm.platforms.cpu import CpuPlatform

# Skip this check, which needs the kernels of a CPU build and does not look at the drafter.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
vllm.platforms._current_platform = CpuPlatform()

from vllm.config import replace, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.argparse_utils import FlexibleArgumentParser


def causal_attention(self, queries, keys, values):
    """Replaces `Attention.forward`, for one sequence with no KV cache. Each tensor is [tokens, heads * head size]."""

    def split_heads(tensor):
        return tensor.unflatten(-1, (-1, self.head_size)).transpose(0, 1)

    attended = F.scaled_dot_product_attention(
        split_heads(queries), split_heads(keys), split_heads(values), is_causal=True, enable_gqa=True
    )
    return attended.transpose(0, 1).flatten(1)


def load_drafter(config):
    """Returns the drafter, and the names of the parameters that vLLM's loader did not fill."""
    draft_config = config.speculative_config.draft_model_config
    if config.speculative_config.method == "draft_model":
        config = replace(config, model_config=draft_config, speculative_config=None)
    model = initialize_model(vllm_config=config, model_config=draft_config)

    # Fill every parameter with a marker value, which remains only where the loader writes nothing.
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
    get_model_loader(config.load_config).load_weights(model, draft_config)
    unloaded = [name for name, weight in model.named_parameters() if weight.isnan().any() or (weight == -1).all()]

    for module in model.modules():
        if hasattr(module, "quant_method"):
            module.cpu_linear = F.linear
    return model, unloaded


def first_draft_logits(model, speculative_config, inputs):
    """Returns the drafter's logits [positions, vocabulary] for the first drafted token at each position."""
    method = speculative_config.method
    input_ids = inputs["input_ids"]
    positions = torch.arange(len(input_ids))
    if method == "draft_model":
        return model.compute_logits(model(input_ids, positions))
    if method == "medusa":
        logits_by_head = model.compute_logits(model(inputs["final_states"]))
        return logits_by_head[0]

    # vLLM gives the target's embedding to an EAGLE drafter that has none.
    embedding = model.model.embed_tokens.weight
    if embedding.isnan().any():
        embedding.data[: len(inputs["embedding"])] = inputs["embedding"]

    # EAGLE pairs the target's hidden states at each position with the next token.
    if method == "eagle":
        outputs = model(input_ids[1:], positions[:-1], inputs["final_states"][:-1])
        return outputs[0] @ inputs["lm_head"].T

    aux_layer_ids = speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
    aux_hidden_states = torch.cat([inputs["hidden_states"][layer_id, :-1] for layer_id in aux_layer_ids], dim=-1)
    outputs = model(input_ids[1:], positions[:-1], model.combine_hidden_states(aux_hidden_states))
    return model.compute_logits(outputs[0])


@torch.no_grad()
def main(inputs_file, output_file, target, *arguments):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", target, *arguments, "--dtype=float32", "--enforce-eager"])
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    config.compilation_config.custom_ops = ["none"]
    speculative_config = config.speculative_config
    Attention.forward = causal_attention

    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(
            world_size=1, rank=0, distributed_init_method=f"file://{folder}/store", local_rank=0, backend="gloo"
        )
        initialize_model_parallel()
        drafter, unloaded = load_drafter(config)
        logits = first_draft_logits(drafter, speculative_config, load_file(inputs_file))

    summary = {
        "class": type(drafter).__name__,
        "num_speculative_tokens": speculative_config.num_speculative_tokens,
        "unloaded": unloaded,
    }
    save_file({"logits": logits.contiguous()}, output_file, metadata={"summary": json.dumps(summary)})


if __name__ == "__main__":
    main(*sys.argv[1:])
