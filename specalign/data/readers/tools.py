"""Converts the tool definitions of any of the APIs to the form in which vLLM passes them to a chat template."""

from typing import Any

from specalign.data.readers.columns import Row
from specalign.data.readers.embedded import parse_embedded, parse_if_embedded
from specalign.data.readers.messages import is_nan
from specalign.utils.errors import require

# A template writes a definition as JSON, so the order of its keys reaches the tokens.
_KEY_ORDER = ("name", "description", "parameters")
_NOT_OF_THE_FUNCTION = ("type", "cache_control", "input_schema")


def row_tools(row: Row) -> list[dict[str, Any]]:
    """Returns the row's tools, in any API's form."""
    tools = parse_embedded(row.get("tools") or row.get("functions"), "tools") or _bfcl_tools(row)
    if not tools or is_nan(tools):
        return []
    tools = [parse_if_embedded(tool) for tool in tools] if isinstance(tools, list) else [tools]
    require(all(isinstance(tool, dict) for tool in tools), "tools is not a list of objects")
    return tools


def is_built_in(tool: dict[str, Any]) -> bool:
    """Returns whether the provider defines the tool, such as web search, so that the request has no definition."""
    has_definition = not tool.keys().isdisjoint(["function", "parameters", "input_schema"])
    return tool.get("type", "function") not in ("function", "custom") and not has_definition


def to_function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        function = tool["function"]
        require(isinstance(function, dict), "a tool's function is not an object")
    else:
        function = {key: value for key, value in tool.items() if key not in _NOT_OF_THE_FUNCTION}
        if "input_schema" in tool:
            function["parameters"] = tool["input_schema"]

    first = {key: function[key] for key in _KEY_ORDER if key in function}
    return {"type": "function", "function": first | function}


def _bfcl_tools(row: Row) -> Any:
    """Returns the column `function` if it holds definitions, as in BFCL. Other data sets keep source code in it."""
    value = parse_if_embedded(row.get("function"))
    tools = value if isinstance(value, list) else [value]
    return tools if all(isinstance(tool, dict) and "parameters" in tool for tool in tools) else None
