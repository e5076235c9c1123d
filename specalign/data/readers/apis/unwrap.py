"""Takes a request out of whatever holds it: a batch file's line, a tracing tool's record, or a JSON string.

A request is known by its shape, so the names of the columns around it do not matter.
"""

from typing import Any, NamedTuple

from specalign.data.readers import columns
from specalign.data.readers.apis.parameters import has_request_fields
from specalign.data.readers.columns import Row, normalise_keys, normalise_name
from specalign.data.readers.embedded import as_object, is_turn_list, parse_if_embedded
from specalign.data.settings import DataSource
from specalign.utils.errors import require

_MAX_WRAPPERS = 4  # one inside another
# LiteLLM, Langfuse and OpenAI's client keep some of a request's parameters in these objects.
_PARAMETER_GROUPS = ("model_parameters", "modelparameters", "optional_params", "extra_body")
_BLANKS: tuple[Any, ...] = (None, "", [], {}, "{}")
_PROMPT_COLUMNS = (*columns.MULTI_TURN, *columns.PROMPTS, "input", "text")


class Unwrapped(NamedTuple):
    """Holds a request's fields, together with those of its wrappers that cannot be taken for a prompt."""

    row: Row
    was_wrapped: bool  # if so, the user's choice of column has been used up
    warnings: list[str]


def unwrap(row: Row, source: DataSource) -> Unwrapped:
    """Returns the request that the row holds, or else the row itself."""
    column = normalise_name(source.column) if source.column else None
    # The body of a batch file's line is a request whatever it holds, and the user's column may be one of its fields.
    if isinstance(row.get("body"), dict) and column != "body":
        row = _without(row, "body") | normalise_keys(row["body"])

    requests = {}
    for name, value in row.items():
        may_hold = name == column if column else name not in columns.ANSWERS
        if may_hold and (request := _find_request(value, "model" in row, _MAX_WRAPPERS)):
            requests[name] = request

    # Beside a prompt of the row's own, only a request that repeats that prompt is the one that was sent.
    own_prompts = [row[name] for name in _PROMPT_COLUMNS if name not in requests and row.get(name) not in _BLANKS]
    found = list(requests.values())
    if own_prompts and not column and requests.keys().isdisjoint(_PROMPT_COLUMNS):
        found = [request for request in found if any(_repeats(request, prompt) for prompt in own_prompts)]
    if not found:
        warnings = [
            f"{name} holds a request, which is not read; name it with {source.section}.column" for name in requests
        ]
        return Unwrapped(_with_parameters(row), was_wrapped=False, warnings=warnings)

    require(
        all(_prompt_of(request) == _prompt_of(found[0]) for request in found),
        f"it holds several requests; name one with {source.section}.column",
    )
    return Unwrapped(_with_parameters(_without(row, *columns.RECOGNISED) | found[0]), was_wrapped=True, warnings=[])


def _find_request(value: Any, has_model: bool, max_wrappers: int) -> Row | None:
    """`has_model` says that the wrapper names the model, as a tracing tool's does."""
    fields = as_object(value)
    if not fields or _is_request(fields, has_model):
        return fields or None
    if max_wrappers > 1:
        for name, inner in fields.items():
            if name not in columns.ANSWERS and (request := _find_request(inner, "model" in fields, max_wrappers - 1)):
                return _without(fields, *columns.RECOGNISED) | request
    return None


def _is_request(fields: Row, has_model: bool) -> bool:
    if any(is_turn_list(parse_if_embedded(fields.get(name))) for name in ("messages", "input")):
        return True
    prompt = _prompt_of(fields)
    return isinstance(prompt, str | list) and not as_object(prompt) and has_request_fields(fields, has_model)


def _prompt_of(request: Row) -> Any:
    return request.get("messages") or request.get("input") or request.get("prompt")


def _repeats(request: Row, prompt: Any) -> bool:
    sent = parse_if_embedded(_prompt_of(request))
    texts = [as_object(turn).get("content") for turn in sent] if isinstance(sent, list) else []
    return parse_if_embedded(prompt) in (sent, *texts)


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
