"""Collects the switches that a request passes to the chat template."""

from typing import Any

from specalign.data.readers.apis import anthropic, responses
from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import parse_embedded
from specalign.data.readers.messages import first_text, is_nan
from specalign.utils.errors import require


def template_kwargs(request: Row) -> dict[str, Any] | None:
    """Returns the request's switches, or None if it has none. Its `chat_template_kwargs` win over the others."""
    switches = responses.switches(request) | anthropic.switches(request)
    if effort := first_text(request, ["reasoning_effort"]):
        switches["reasoning_effort"] = effort
    if "reasoning_effort" in switches:
        # vLLM does this for templates that only switch reasoning on or off.
        switches.setdefault("enable_thinking", switches["reasoning_effort"] != "none")

    explicit = parse_embedded(request.get("chat_template_kwargs"), "chat_template_kwargs")
    if explicit and not is_nan(explicit):
        require(isinstance(explicit, dict), "chat_template_kwargs is not an object")
        switches |= {str(name): value for name, value in explicit.items()}
    return switches or None
