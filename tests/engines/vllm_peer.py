"""Runs in vLLM's environment, with no GPU: its argument and config parsers, its loader, and a drafter's forward pass.

Its compiled kernels cannot run there, so attention is PyTorch's. Arguments: a file of inputs, a file for the results,
and the arguments of `vllm serve`.
"""

# ruff: noqa: E402  (vLLM chooses its platform while it is imported)

import json
import os
import sys
import tempfile

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}

import torch
import torch.nn.functional as F
import vllm.platforms
from safetensors.torch import load_file, save_file
from vllm.platforms.cpu import CpuPlatform

# This demands the kernels of a CPU build, and reads nothing of a drafter.
CpuPlatform.check_and_update_config = classmethod(lambda *_: None)
vllm.platforms._current_platform = CpuPlatform()

from vllm.config import replace, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.argparse_utils import FlexibleArgumentParser


def attend(self, queries, keys, values):
    heads = (part.unflatten(-1, (-1, self.head_size)).transpose(0, 1) for part in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)


def load(config):
    """The drafter, and the weights that its loader left as they were."""
    draft = config.speculative_config.draft_model_config
    if config.speculative_config.method == "draft_model":
        config = replace(config, model_config=draft, speculative_config=None)
    model = initialize_model(vllm_config=config, model_config=draft)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
    get_model_loader(config.load_config).load_weights(model, draft)
    for module in model.modules():
        if hasattr(module, "quant_method"):
            module.cpu_linear = F.linear
    return model, [name for name, p in model.named_parameters() if p.isnan().any() or (p == -1).all()]


def forward(model, speculative, inputs):
    ids, method = inputs["input_ids"], speculative.method
    positions = torch.arange(len(ids))
    if method == "draft_model":
        return model.compute_logits(model(ids, positions))
    if method == "medusa":
        return model.compute_logits(model(inputs["final"]))[0]
    if model.model.embed_tokens.weight.isnan().any():
        model.model.embed_tokens.weight.data[: len(inputs["embedding"])] = inputs["embedding"]
    if method == "eagle":
        return model(ids[1:], positions[:-1], inputs["final"][:-1])[0] @ inputs["head"].T
    aux_layer_ids = speculative.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
    hidden_states = model.combine_hidden_states(
        torch.cat([inputs["states"][layer_id, :-1] for layer_id in aux_layer_ids], dim=-1)
    )
    return model.compute_logits(model(ids[1:], positions[:-1], hidden_states)[0])


@torch.no_grad()
def main(inputs, output, model, *arguments):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", model, *arguments, "--dtype=float32", "--enforce-eager"])
    config = EngineArgs.from_cli_args(parsed).create_engine_config()
    config.compilation_config.custom_ops = ["none"]
    Attention.forward, speculative = attend, config.speculative_config
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel()
        drafter, unloaded = load(config)
        logits = forward(drafter, speculative, load_file(inputs))
    facts = {"class": type(drafter).__name__, "length": speculative.num_speculative_tokens, "unloaded": unloaded}
    save_file({"logits": logits.contiguous()}, output, {"facts": json.dumps(facts)})


if __name__ == "__main__":
    main(*sys.argv[1:])
