"""Lists the targets whose aux hidden states each engine gives to a drafter. Engines add that model by model.

A target is named by the `model_type` of its text decoder. The lists are read from the sources of vLLM 0.36.0,
SGLang 1.0.1 and llama.cpp f5e6915c2.
"""

from dataclasses import dataclass, replace

from specalign.engines.support import Support, Supported, Unsupported


@dataclass(frozen=True)
class AuxStates:
    """A model type that is in none of the sets has not been checked."""

    given: frozenset[str]
    lacking: frozenset[str]
    given_with_flags: frozenset[str] = frozenset()  # only if the server is started with `flags`, as `note` explains
    flags: tuple[str, ...] = ()
    note: str = ""
    without_shared_embedding: frozenset[str] = frozenset()  # the engine does not find these targets' embedding

    def flags_for(self, model_type: str) -> tuple[str, ...]:
        return self.flags if model_type in self.given_with_flags else ()

    def narrow(self, support: Support, model_type: str) -> Support:
        """Narrows an engine's support for a drafter that reads aux hidden states from a target of this model type."""
        if model_type in self.lacking:
            return Unsupported(f"it cannot read the inner layers of a {model_type} target")
        if model_type in self.without_shared_embedding:
            return Unsupported(f"it cannot share the embedding of a {model_type} target with a drafter")

        if model_type in self.given or not isinstance(support, Supported):
            return support

        note = f"Whether it can read the inner layers of a {model_type} target has not been checked."
        if model_type in self.given_with_flags:
            note = self.note
        return replace(support, flags=support.flags + self.flags_for(model_type), note=f"{support.note} {note}".strip())


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


_EVERYWHERE = _types("llama mistral qwen3 qwen3_moe gpt_oss")

# vLLM and SGLang give these to every kind of drafter.
_IN_BOTH_SERVERS = _EVERYWHERE | _types(
    "deepseek_v2 deepseek_v3 deepseek_v32 gemma4_text llama4_text ministral3 phi3 qwen3_5_moe_text qwen3_5_text "
    "qwen3_next qwen3_vl_moe_text qwen3_vl_text"
)
_IN_NEITHER_SERVER = _types("bamba falcon_h1 gemma2 gpt2 granitemoehybrid jamba mamba2 opt")
_ONLY_IN_VLLM = _types("gemma gpt_neox granite olmo2 olmo3 phi seed_oss smollm3 starcoder2")
_NOT_IN_SGLANG = _IN_NEITHER_SERVER | _ONLY_IN_VLLM | _types("cohere2 glm4 mixtral")
# SGLang gives these to EAGLE-3, and not to block drafters.
_NOT_FOR_BLOCKS = _types("minimax_m2 qwen2 qwen2_5_vl_text qwen2_moe")

IN_VLLM = AuxStates(
    given=_IN_BOTH_SERVERS | _ONLY_IN_VLLM | _NOT_FOR_BLOCKS | _types("kimi_linear nemotron_h"),
    lacking=_IN_NEITHER_SERVER | _types("lfm2"),
    given_with_flags=_types("cohere2 gemma3_text glm4 glm4_moe mixtral"),
    flags=("--model-impl", "transformers"),
    note=(
        "vLLM's own code for this target gives a drafter no hidden states, so the command uses its transformers "
        "backend. Compare the speed with that of a plain server without that flag."
    ),
    without_shared_embedding=_types("gpt_neox"),
)
IN_SGLANG = AuxStates(
    given=_IN_BOTH_SERVERS | _NOT_FOR_BLOCKS | _types("gemma3_text glm4_moe"),
    lacking=_NOT_IN_SGLANG | _types("kimi_linear lfm2 nemotron_h"),
)
FOR_BLOCKS_IN_SGLANG = AuxStates(
    given=_IN_BOTH_SERVERS | _types("lfm2 nemotron_h"),
    lacking=_NOT_IN_SGLANG | _NOT_FOR_BLOCKS | _types("gemma3_text glm4_moe"),
)
IN_LLAMA_CPP = AuxStates(
    given=_EVERYWHERE | _types("granite mixtral"),
    lacking=_types(
        "deepseek_v2 deepseek_v3 gemma gemma2 gemma3_text glm4_moe gpt2 llama4_text ministral3 phi3 qwen2 qwen2_moe"
    ),
)

# SGLang cannot share the embedding and the LM head of these with a drafter, which even EAGLE-1 needs.
SGLANG_WITHOUT_SHARED_HEAD = _types(
    "cohere2 gemma gemma2 gpt2 granite granitemoehybrid kimi_linear lfm2 mamba2 mixtral olmo2 phi starcoder2"
)
