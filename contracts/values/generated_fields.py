"""The ids and times that providers and agent frameworks draw anew for each message.

They are known by the shape of the object that holds them, so an `id` or a `timestamp` in a user's
own data, even inside a message, is left as it is.
"""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from affidavit.contracts.values.heads import Folds

_OPENAI_OBJECTS = ("chat.completion", "chat.completion.chunk", "response")
_CALLS_AND_RESULTS = frozenset(
    """function_call function_call_output custom_tool_call custom_tool_call_output web_search_call
    file_search_call tool_call tool_call_chunk tool_use server_tool_use tool_result
    web_search_tool_result""".split()  # noqa: SIM905
)
_IDS = frozenset(
    """id call_id item_id tool_call_id tool_use_id run_id conversation_id provider_response_id
    previous_response_id""".split()  # noqa: SIM905
)
_NOISE = frozenset(
    """timestamp request_timestamp duration created created_at completed_at system_fingerprint
    obfuscation prompt_cache_key signature encrypted_content history_digest usage usage_metadata
    response_metadata provider_data provider_details failed_attempts""".split()  # noqa: SIM905
)
_OF_A_REQUEST = ("previous_response_id", "prompt_cache_key")
_USERS_OWN = ("args", "arguments", "artifact", "function", "input", "metadata")
_LONG_LIST = 16


Steadied: TypeAlias = tuple[list[Any], dict[str, int]]
"""Some items of a list made steady, and the numbers of all the ids up to there."""


def steady(tree: Any, folds: Folds[Steadied] | None = None) -> Any:
    """JSON data or a stored tree, with generated ids numbered in order and times left out.

    With `folds`, the messages of a request that were seen before cost little. Only read the result.
    """
    return _Normalizer({}, folds).value(tree)


def steady_items(items: list[Any]) -> Any:
    """A session's items made steady, and without the prompt that pydantic-ai notes on a request.

    A later turn is sent its own agent's instructions, so those don't tell two appends apart.
    """
    return _PromptlessNormalizer({}).value(items)


def _steadied(before: Steadied, items: list[Any]) -> Steadied:
    numbers = dict(before[1])
    return before[0] + _Normalizer(numbers).value(items), numbers


class _Normalizer:
    def __init__(self, numbers: dict[str, int], folds: Folds[Steadied] | None = None) -> None:
        self._numbers = numbers
        self._folds = folds
        self._found = False

    def value(self, tree: Any) -> Any:
        if type(tree) is list:
            if self._folds is None or len(tree) < _LONG_LIST:
                return [self.value(item) for item in tree]
            items, numbers = self._folds.fold(([], self._numbers), tree, _steadied)
            self._numbers = dict(numbers)
            return items
        if type(tree) is str:
            return self._text(tree)
        if type(tree) is not dict:
            return tree
        if type(encoded := tree.get("$bytes")) is str and encoded.startswith(("W3si", "eyJ")):
            with suppress(ValueError):
                text = base64.b64decode(encoded).decode()
                return tree if (normalized := self._text(text)) is text else normalized
        if "billing" in tree and "status" in tree and "headers" in tree:
            tree = {**tree, "headers": None}
        if "model" in tree and ("messages" in tree or "input" in tree):
            tree = {
                **tree,
                **{key: self._member(tree, key, tree.get(key)) for key in _OF_A_REQUEST},
            }
        if not _is_generated(tree):
            return {key: self.value(item) for key, item in tree.items()}
        self._found = True
        return {key: self._member(tree, key, item) for key, item in tree.items()}

    def _member(self, message: Mapping[str, Any], key: str, item: Any) -> Any:
        if key in _IDS and type(item) is str:
            return self._numbers.setdefault(item, len(self._numbers))
        if key in _NOISE:
            return None
        is_result = key == "content" and "part_kind" in message
        if key in _USERS_OWN or is_result or type(item) is str:
            return item
        return self.value(item)

    def _text(self, text: str) -> Any:
        """A history may be kept as JSON text."""
        if not text.startswith(('[{"', '{"')):
            return text
        inner = type(self)({})
        with suppress(ValueError, RecursionError):
            normalized = inner.value(json.loads(text))
            return json.dumps(normalized) if inner._found else text
        return text


class _PromptlessNormalizer(_Normalizer):
    def _member(self, message: Mapping[str, Any], key: str, item: Any) -> Any:
        if key == "instructions" and message.get("kind") == "request":
            return None
        return super()._member(message, key, item)


def _is_generated(fields: Mapping[str, Any]) -> bool:
    kind = fields.get("type")
    if type(kind) is str and (
        kind in _CALLS_AND_RESULTS
        or (kind.startswith("response.") and "sequence_number" in fields)
        or (kind == "message" and "role" in fields and "content" in fields)
        or (kind == "function" and "function" in fields)
        or (kind == "reasoning" and ("summary" in fields or "reasoning" in fields))
        or (kind == "thinking" and "thinking" in fields)
        or (kind == "text" and "text" in fields and "annotations" in fields)
    ):
        return True
    return (
        fields.get("object") in _OPENAI_OBJECTS
        or (fields.get("role") == "tool" and "tool_call_id" in fields)
        or ("part_kind" in fields and ("content" in fields or "tool_name" in fields))
        or (fields.get("kind") in ("request", "response") and "parts" in fields)
        or ("additional_kwargs" in fields and "response_metadata" in fields)
    )
