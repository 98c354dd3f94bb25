"""Whatever the installed SDKs can send or report has a class in the meter's tables."""

import typing
from collections import defaultdict

import anthropic.types
import anthropic.types.beta
import openai.types
import openai.types.beta
import openai.types.chat
import openai.types.responses
import pytest
import typing_extensions
from pydantic import BaseModel

from affidavit.integrations.meter.anthropic_api import MESSAGES
from affidavit.integrations.meter.meter import family
from affidavit.integrations.meter.openai_api import CHAT, EMBEDDINGS, RESPONSES

O, A = openai.types, anthropic.types  # noqa: E741
REQUESTS = [
    (CHAT, O.chat.CompletionCreateParams),
    (RESPONSES, O.responses.ResponseCreateParams),
    (RESPONSES, O.beta.ResponseCreateParams),
    (EMBEDDINGS, O.EmbeddingCreateParams),
    (MESSAGES, A.MessageCreateParams),
    (MESSAGES, A.beta.MessageCreateParams),
]
USAGES = [
    (CHAT, O.CompletionUsage),
    (RESPONSES, O.responses.ResponseUsage | O.beta.BetaResponseUsage),
    (EMBEDDINGS, O.create_embedding_response.Usage),
    (MESSAGES, A.Usage | A.MessageDeltaUsage | A.beta.BetaUsage | A.beta.BetaMessageDeltaUsage),
]
ITEM_PLACES = ("messages", "input", "content", "output", "tool_changes")
TOOL_PLACES = ("tools", "tool", "definition", "reference")


def by_path(value):
    return getattr(value, "path", "")


def shapes_in(annotation):
    if isinstance(annotation, typing_extensions.TypeAliasType):
        yield from shapes_in(annotation.__value__)
    elif typing.get_origin(annotation) not in (None, typing.Literal):
        for argument in typing.get_args(annotation):
            yield from shapes_in(argument)
    elif typing_extensions.is_typeddict(annotation) or (
        isinstance(annotation, type) and issubclass(annotation, BaseModel)
    ):
        yield annotation


def fields_of(shape):
    if issubclass(shape, BaseModel):
        return {name: field.annotation for name, field in shape.model_fields.items()}
    return typing_extensions.get_type_hints(shape)


def literals_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    return {text for argument in typing.get_args(annotation) for text in literals_in(argument)}


def types_by_place(annotation):
    """The `type` of every object that can lie, however deep, in a field of each name."""
    found, seen, pending = defaultdict(set), set(), [("", annotation)]
    while pending:
        place, annotation = pending.pop()
        for shape in shapes_in(annotation):
            if (place, shape) not in seen:
                seen.add((place, shape))
                fields = fields_of(shape)
                found[place] |= literals_in(fields.get("type"))
                pending += fields.items()
    return found


@pytest.mark.parametrize(("api", "request_type"), REQUESTS, ids=by_path)
def test_every_field_of_a_request_is_classed(api, request_type):
    names = {name for shape in shapes_in(request_type) for name in fields_of(shape)}
    assert "model" in names and names - api.fields.keys() == set()


@pytest.mark.parametrize(
    ("api", "request_type"), [pair for pair in REQUESTS if pair[0] is not EMBEDDINGS], ids=by_path
)
def test_every_kind_of_item_and_tool_is_classed(api, request_type):
    found = types_by_place(request_type)
    items = {kind for place in ITEM_PLACES for kind in found[place]}
    tools = {family(kind) for place in TOOL_PLACES for kind in found[place]}
    assert len(items) > 3 and "custom" in tools
    assert (items - api.items.keys(), tools - api.tools.keys()) == (set(), set())


@pytest.mark.parametrize(("api", "usage_type"), USAGES, ids=by_path)
def test_every_field_of_the_usage_is_classed(api, usage_type):
    names, pending = set(), [usage_type]
    while pending:
        for shape in shapes_in(pending.pop()):
            names |= fields_of(shape).keys()
            pending += fields_of(shape).values()
    assert names and names - api.usage_fields.keys() == set()
