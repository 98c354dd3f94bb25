"""pydantic-ai's messages less their timestamps and generated ids, so that each pass agrees."""

from typing import Any

from affidavit.integrations.frameworks.models import Ordinals

_OF_A_MESSAGE = ("kind", "instructions")
_VARYING_IN_A_PART = ("timestamp", "metadata", "tool_call_id")


def steady_messages(dumped: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Only the envelope is touched: a `timestamp` in a tool's result is the model's to read."""
    ids = Ordinals()
    return [
        {
            **{key: message[key] for key in _OF_A_MESSAGE if message.get(key) is not None},
            "parts": [_steady_part(part, ids) for part in message["parts"]],
        }
        for message in dumped
    ]


def steady(tree: Any) -> Any:
    """JSON data with every list of messages in it made steady."""
    match tree:
        case [{"kind": "request" | "response", "parts": list()}, *_]:
            return steady_messages(tree)
        case {"kind": "request" | "response", "parts": list()}:
            return steady_messages([tree])[0]
        case list():
            return [steady(item) for item in tree]
        case dict():
            return {key: steady(value) for key, value in tree.items()}
    return tree


def _steady_part(part: dict[str, Any], ids: Ordinals) -> dict[str, Any]:
    kept = {k: v for k, v in part.items() if v is not None and k not in _VARYING_IN_A_PART}
    if part.get("tool_call_id") and part.get("tool_name"):
        kept["call"] = ids[part["tool_call_id"]]
    return kept
