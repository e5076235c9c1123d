"""Takes a request out of whatever holds it: a batch file's line, a tracing tool's record, or a JSON string.

A request is known by its shape, so the names of the columns around it do not matter.
"""

from typing import Any, NamedTuple

from specalign.data.readers import columns
from specalign.data.readers.columns import Row, normalise_keys, normalise_name
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.data.settings import DataSource
from specalign.utils.errors import require

_MAX_WRAPPERS = 4  # one inside another
# LiteLLM, Langfuse and OpenAI's client keep some of a request's parameters in these objects.
_PARAMETER_GROUPS = ("model_parameters", "modelparameters", "optional_params", "extra_body")
_BLANKS: tuple[Any, ...] = (None, "", [], {}, "{}")


class Unwrapped(NamedTuple):
    """Holds a request's fields, together with those of its wrappers that cannot be taken for a prompt."""

    row: Row
    column: str | None  # the user's choice of column, unless it held the request


def unwrap(row: Row, source: DataSource) -> Unwrapped:
    """Returns the request that the row holds, or else the row itself."""
    column = normalise_name(source.column) if source.column else None
    # The body of a batch file's line is a request whatever it holds, and the user's column may be one of its fields.
    if isinstance(row.get("body"), dict) and column != "body":
        row = _without(row, "body") | normalise_keys(row["body"])

    holders = _names_that_may_hold_a_request(row, column)
    found = [request for name in holders if (request := _find_request(row[name], _MAX_WRAPPERS))]
    if not found:
        return Unwrapped(_with_parameters(row), column)

    require(
        all(_prompt_of(request) == _prompt_of(found[0]) for request in found),
        f"it holds several requests; name one with {source.section}.column",
    )
    return Unwrapped(_with_parameters(_without(row, *columns.RECOGNISED) | found[0]), column=None)


def _names_that_may_hold_a_request(row: Row, column: str | None) -> list[str]:
    if column:
        return [column] if column in row else []
    # Beside a filled prompt column, another column's request is not the prompt.
    prompt_columns = [name for name in (*columns.MULTI_TURN, *columns.PROMPTS) if row.get(name) not in _BLANKS]
    if is_turn_list(row.get("input")):
        return prompt_columns
    return prompt_columns or [name for name in row if name not in columns.ANSWERS]


def _find_request(value: Any, max_wrappers: int) -> Row | None:
    fields = as_object(value)
    if not fields or _is_request(fields):
        return fields or None
    if max_wrappers > 1:
        for name, inner in fields.items():
            if name not in columns.ANSWERS and (request := _find_request(inner, max_wrappers - 1)):
                return _without(fields, *columns.RECOGNISED) | request
    return None


def _is_request(fields: Row) -> bool:
    if any(is_turn_list(parse_if_embedded(fields.get(name))) for name in ("messages", "input")):
        return True
    prompt = _prompt_of(fields)
    has_settings = "model" in fields or "max_tokens" in fields
    return has_settings and isinstance(prompt, str | list) and not as_object(prompt)


def _prompt_of(request: Row) -> Any:
    return request.get("messages") or request.get("input") or request.get("prompt")


def _with_parameters(row: Row) -> Row:
    """Moves the parameters that are logged in a group up to the request, whose own fields win."""
    for name in _PARAMETER_GROUPS:
        if name in row:
            group = as_object(row[name])
            row = _without(group, *columns.RECOGNISED) | _without(row, name)
            # LiteLLM logs the input of a Responses request as `messages`.
            if "instructions" in group and "messages" in row:
                row = _without(row, "messages") | {"instructions": group["instructions"], "input": row["messages"]}
    return row


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}
