"""Builds a tiny random model of each widely used architecture, with sizes that vLLM's CPU kernels take."""

import json
from dataclasses import dataclass, field

import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from specalign.target.model_class import auto_class

COMMON = {
    "vocab_size": tiny.NUM_TOKENS,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
DROP = object()  # leaves a key of COMMON out


@dataclass(frozen=True)
class Architecture:
    """Holds the config of one `model_type`. A vision wrapper's own keys are in `wrapper`, and the text's in `text`."""

    title: str
    text: dict = field(default_factory=dict)
    wrapper: dict | None = None
    has_mtp_head: bool = False


_NO_GROUPS = {"num_key_value_heads": DROP, "head_dim": DROP}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # only vLLM reads these
_LATENT = {
    "num_key_value_heads": 2,
    "head_dim": DROP,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_DEEPSEEK_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_QWEN_MOE = _EXPERTS | {"shared_expert_intermediate_size": 64}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = _SLIDING | {
    "global_head_dim": 128,
    "vocab_size_per_layer_input": tiny.NUM_TOKENS,
    "hidden_size_per_layer_input": 16,
    "num_kv_shared_layers": 2,
    "pad_token_id": 0,
}


def _multi_axis_rope(sections, **keys):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **keys}}


_QWEN3_5 = _GATED_DELTA | _multi_axis_rope([3, 3, 2], mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_VL = _multi_axis_rope([12, 10, 10], mrope_interleaved=True)
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128}
_VISION = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}

ARCHITECTURES = {
    "llama": Architecture("Llama 2 and 3", {"rope_parameters": tiny.LLAMA3 | {"rope_theta": 1e4}}),
    "llama4_text": Architecture("Llama 4", {"num_local_experts": 2, "intermediate_size_mlp": 128}),
    "mistral": Architecture("Mistral", {"sliding_window": None}),
    "mixtral": Architecture("Mixtral", _LOCAL_EXPERTS),
    "mistral3": Architecture(
        "Mistral Small 3",
        {"model_type": "mistral", "sliding_window": None},
        wrapper={"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 64}, "image_token_index": 999},
    ),
    "ministral3": Architecture(
        "Ministral 3", {"rope_parameters": _DEEPSEEK_YARN | {"llama_4_scaling_beta": 0.1}, "sliding_window": None}
    ),
    "qwen2": Architecture("Qwen2 and 2.5"),
    "qwen2_moe": Architecture("Qwen2-MoE", _QWEN_MOE),
    "qwen2_5_vl": Architecture("Qwen2.5-VL", _multi_axis_rope([8, 12, 12]), wrapper={"vision_config": _QWEN_VISION}),
    "qwen3": Architecture("Qwen3"),
    "qwen3_moe": Architecture("Qwen3-MoE", _EXPERTS),
    "qwen3_vl": Architecture(
        "Qwen3-VL", _QWEN3_VL, wrapper={"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}
    ),
    "qwen3_next": Architecture("Qwen3-Next", _GATED_DELTA | _QWEN_MOE, has_mtp_head=True),
    "qwen3_5": Architecture("Qwen3.5", _QWEN3_5, wrapper={"vision_config": _QWEN_VISION}, has_mtp_head=True),
    "qwen3_5_moe": Architecture(
        "Qwen3.5-MoE", _QWEN3_5 | _QWEN_MOE, wrapper={"vision_config": _QWEN_VISION}, has_mtp_head=True
    ),
    "qwen3_5_text": Architecture("Qwen3.5, saved as text only", _QWEN3_5, has_mtp_head=True),
    "gemma2": Architecture("Gemma 2", _SLIDING | {"query_pre_attn_scalar": 64}),
    "gemma3_text": Architecture("Gemma 3 1B", _SLIDING),
    "gemma3": Architecture(
        "Gemma 3",
        _SLIDING,
        wrapper={"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4_text": Architecture("Gemma 4, saved as text only", _GEMMA4),
    "gemma4": Architecture(
        "Gemma 4",
        _GEMMA4,
        wrapper={"vision_config": _VISION | {"num_key_value_heads": 1, "position_embedding_size": 64}},
    ),
    "gpt_oss": Architecture("gpt-oss", _LOCAL_EXPERTS | _SLIDING),
    "deepseek_v2": Architecture("DeepSeek-V2", _LATENT | _ROUTED_EXPERTS),
    "deepseek_v3": Architecture(
        "DeepSeek-V3 and R1, Kimi K2",
        _LATENT | _ROUTED_EXPERTS | _SIGMOID_ROUTER | {"rope_parameters": _DEEPSEEK_YARN},
        has_mtp_head=True,
    ),
    "deepseek_v32": Architecture("DeepSeek-V3.2", _LATENT | _ROUTED_EXPERTS),
    "glm4": Architecture("GLM-4"),
    "glm4_moe": Architecture(
        "GLM-4.5", _ROUTED_EXPERTS | {"num_attention_heads": 3, "attention_bias": True}, has_mtp_head=True
    ),
    "minimax_m2": Architecture(
        "MiniMax-M2", _LOCAL_EXPERTS | {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True}
    ),
    "kimi_linear": Architecture(
        "Kimi Linear",
        _LATENT
        | _LOCAL_EXPERTS
        | {"layer_types": _GATED_DELTA["layer_types"], "linear_num_heads": 2, "q_lora_rank": None}
        | {"moe_intermediate_size": 64},
    ),
    "nemotron_h": Architecture(
        "Nemotron-H and Nemotron 3",
        {"layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention"]}
        | {"num_hidden_layers": DROP, "mamba_num_heads": 4, "n_groups": 1, "ssm_state_size": 16, "chunk_size": 16},
    ),
    "granite": Architecture("Granite 3", {"logits_scaling": 2.0, "attention_multiplier": 0.125}),
    "granitemoehybrid": Architecture(
        "Granite 4",
        _MAMBA | _LOCAL_EXPERTS | {"layer_types": _GATED_DELTA["layer_types"], "shared_intermediate_size": 64},
    ),
    "falcon_h1": Architecture("Falcon-H1", _MAMBA | {"mamba_d_ssm": 256}),
    "jamba": Architecture(
        "Jamba", {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    ),
    "lfm2": Architecture("LFM2", {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False}),
    "mamba2": Architecture(
        "Mamba-2, Codestral Mamba",
        _NO_GROUPS | {"num_attention_heads": DROP, "num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    ),
    "phi3": Architecture("Phi-3 and Phi-4"),
    "olmo3": Architecture("OLMo 3", _SLIDING),
    "smollm3": Architecture("SmolLM3"),
    "cohere2": Architecture("Command A", _SLIDING | {"head_dim": DROP, "logit_scale": 0.5}),
    "seed_oss": Architecture("Seed-OSS", {"attention_dropout": 0.0, "residual_dropout": 0.0}),
    "gpt_neox": Architecture("Pythia", _NO_GROUPS),
    "gpt2": Architecture(
        "GPT-2", _NO_GROUPS | {"intermediate_size": DROP, "tie_word_embeddings": True, "initializer_range": 0.3}
    ),
    "rwkv": Architecture("RWKV-4", _NO_GROUPS | {"num_attention_heads": DROP}),
}


def make_config(model_type, **overrides):
    architecture = ARCHITECTURES[model_type]
    text = {key: value for key, value in (COMMON | architecture.text | overrides).items() if value is not DROP}
    if architecture.wrapper is None:
        return AutoConfig.for_model(model_type, **text)

    # transformers changes the dicts that it is given.
    wrapper = json.loads(json.dumps(architecture.wrapper))
    return AutoConfig.for_model(model_type, text_config=text, tie_word_embeddings=False, **wrapper)


def make_model(folder, model_type, seed=0, tokenizer=None, dtype=torch.float32, shard_size="1GB", **overrides):
    """Saves a random model, with its MTP head if the family has one, and a tokenizer. Returns the folder."""
    torch.manual_seed(seed)
    _random_model(make_config(model_type, **overrides)).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or tiny.make_ascii_tokenizer()).save_pretrained(folder)
    if model_type == "gemma3":
        _add_gemma_processor(folder)
    if ARCHITECTURES[model_type].has_mtp_head:
        _add_mtp_head(folder, model_type, dtype, overrides)
    return folder


def load_reference(folder):
    """Returns the model as transformers runs it, in fp32."""
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def _random_model(config):
    if hasattr(config, "vision_config"):
        from transformers import AutoModelForImageTextToText as model_class
    else:
        model_class = auto_class(config)
    model = model_class.from_config(config)

    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            # A slow decay makes a recurrent state matter, so that a wrong one changes the output.
            tensor.uniform_(-4, -2)
        elif tensor.ndim == 1 and tensor.is_floating_point():
            # Fresh norms and biases are all ones or zeros, which hides a mistake in applying them.
            tensor += 0.2 * torch.randn_like(tensor)
    # A drafter cannot learn the top token of a flat distribution.
    if not model.config.tie_word_embeddings:
        model.get_output_embeddings().weight.mul_(3)
    return model


def _add_gemma_processor(folder):
    """vLLM's transformers backend builds the processor even for text alone."""
    classes = {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(classes))
    tokens = dict.fromkeys(["boi_token", "eoi_token", "image_token"], "<|im_start|>")
    tiny.edit_json(folder / "tokenizer_config.json", **tokens)


def _add_mtp_head(folder, model_type, dtype, overrides):
    """Adds a random head under the names of the published models, with the last layer of another random model."""
    scratch = folder / "head"
    config = make_config(model_type, **overrides)
    _random_model(config).save_pretrained(scratch)
    donor = load_file(scratch / "model.safetensors")
    for path in scratch.iterdir():
        path.unlink()
    scratch.rmdir()

    text_config = config.get_text_config()
    depth = text_config.num_hidden_layers
    width = text_config.hidden_size
    last_layer = f"layers.{depth - 1}."
    layer = {name.partition(last_layer)[2]: tensor for name, tensor in donor.items() if last_layer in name}

    if model_type.startswith("qwen"):
        head = {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
        head["mtp.fc.weight"] = 0.1 * torch.randn(width, 2 * width)
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            head[f"mtp.{norm}.weight"] = 0.2 * torch.randn(width)
        count_key = "mtp_num_hidden_layers"
    else:
        layer["eh_proj.weight"] = 0.1 * torch.randn(width, 2 * width)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            layer[f"{norm}.weight"] = 1 + 0.2 * torch.randn(width)
        layer["embed_tokens.weight"] = donor["model.embed_tokens.weight"]
        layer["shared_head.head.weight"] = donor["lm_head.weight"]
        head = {f"model.layers.{depth}.{name}": tensor for name, tensor in layer.items()}
        count_key = "num_nextn_predict_layers"

    shard = sorted(folder.glob("*.safetensors"))[-1]
    head = {name: tensor.to(dtype) for name, tensor in head.items()}
    save_file(load_file(shard) | head, shard.with_suffix(".new"), {"format": "pt"})
    shard.with_suffix(".new").replace(shard)

    index = folder / "model.safetensors.index.json"
    if index.exists():
        tiny.edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | dict.fromkeys(head, shard.name))
    saved = json.loads((folder / "config.json").read_text())
    saved.get("text_config", saved)[count_key] = 1
    (folder / "config.json").write_text(json.dumps(saved))
