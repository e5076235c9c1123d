"""Lists the serving engines. The config imports this module, so nothing that it imports may need torch."""

# isort: off
from specalign.engines.base import Engine
from specalign.engines.llama_cpp import LlamaCppEngine
from specalign.engines.sglang import SglangEngine
from specalign.engines.support import SupportByEngine
from specalign.engines.vllm.engine import VllmEngine
# isort: on

# The value of `serve`, and a result's `backend`, that stands for specalign's decoder and not for an engine.
OWN_DECODER = "specalign"

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (VllmEngine(), SglangEngine(), LlamaCppEngine())}


def require_aux_hidden_states_support(support_by_engine: SupportByEngine, model_type: str) -> SupportByEngine:
    """Narrows each engine's support for a drafter that reads aux hidden states from a target of this model type."""
    return {name: ENGINES[name].aux_states.narrow(support, model_type) for name, support in support_by_engine.items()}
