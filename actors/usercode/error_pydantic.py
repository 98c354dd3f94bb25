"""pydantic's `ValidationError`, which keeps its state where no attribute shows it."""

from typing import Any

from affidavit.actors.usercode.error_classes import loaded

NOT_KEPT = "<not kept>"
"""In `errors()`, for an input or a part of a context that can't be stored or must stay hidden."""


def validation_parts(error: Any) -> tuple[list[Any], list[dict[str, Any]]] | None:
    """Its title and options, and its `errors()`. `None` for any other error."""
    cls = loaded("pydantic_core", "ValidationError")
    if cls is None or not isinstance(error, cls):
        return None
    title, _, input_type, hide_input = cls.__reduce__(error)[1]
    lines = error.errors(include_url=True)
    if hide_input:
        lines = [line | {"input": NOT_KEPT} for line in lines]
    return [title, input_type, hide_input], lines


def validation_error(cls: Any, options: list[Any], lines: list[dict[str, Any]]) -> Any:
    title, input_type, hide_input = options
    return cls.from_exception_data(title, list(map(_details, lines)), input_type, hide_input)


def _details(line: dict[str, Any]) -> dict[str, Any]:
    """Only pydantic's own kinds of error have a `url`, and it words their messages itself."""
    kind, context = line["type"], line.get("ctx")
    if "url" in line and NOT_KEPT not in (context or {}).values():
        return line
    custom = loaded("pydantic_core", "PydanticCustomError")(kind, line["msg"], context)
    return {"type": custom, "loc": line["loc"], "input": line["input"]}
