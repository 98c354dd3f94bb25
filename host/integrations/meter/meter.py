"""What a request may do and cost, and what its reply did cost."""

import re
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from attrs import evolve, frozen

from affidavit.actors.executors.step_api import refused
from affidavit.contracts.budgets import LONGEST_LABEL, Cost
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.heads import Folds
from affidavit.integrations.meter import anthropic_api, openai_api, other_api
from affidavit.integrations.meter.api import (
    Api,
    Body,
    Bounds,
    Kind,
    Usage,
    Variant,
    dicts_in,
    size_of,
)
from affidavit.integrations.prices import ModelPrices, Price

# Providers put text of their own before a prompt, and more if it has tools.
_TEMPLATE_TOKENS = 128
_TOOL_PROMPT_TOKENS = 1024
_INSIDE_AN_ITEM = ("content", "output", "tool_changes")
_AROUND_A_TOOL = ("tools", "add", "definition", "reference")
_DATE = re.compile(r"_\d{4}[\d_]*$")
_APIS = {
    api.path: api
    for api in (*openai_api.APIS, *anthropic_api.APIS, other_api.OTHER, other_api.COUNTING)
}
_ALSO_CALLED = {
    "mcp_server": "mcp mcp_approval_response mcp_servers mcp_tool_reference mcp_toolset "
    "mcp_toolset_reference",
    "code_execution": "code_interpreter container",
}
"""What one name in `inline` lets through, under each provider's own names."""
_OVERLOADED = (503, 529)
_TIMED_OUT = (408, 499)


@frozen
class Quote:
    """What the meter makes of a request."""

    billing: Body
    """All that its price depends on besides its usage. It is recorded with the reply."""
    reserve: Cost
    lack: str
    """If the reserve has no tokens or no dollars, why, as the end of a sentence."""

    def unreserved(self) -> Refusal:
        return Refusal(
            "budget.unreserved",
            "A budget needs the most that a call can cost, but this request to "
            f"{self.billing['model']!r} {self.lack}.",
        )


@frozen
class Meter:
    """Screens and quotes a request before it is sent, and prices its reply."""

    prices: dict[str, Price]
    inline: Collection[str] = ()
    """Among these may be kinds of tool that the provider runs, and the user says are safe."""

    def learn_prices(self, other: "Meter") -> None:
        self.prices.update(other.prices | self.prices)

    def quote(
        self, api: Api, body: Body, provider: str | None, folds: "Folds[Prompt] | None" = None
    ) -> Quote:
        """Refuses a request that could change something, since a model call may be sent again."""
        model, provider = str(body.get("model", "")), provider or api.provider
        billing: Body = {
            "endpoint": api.path,
            "provider": provider,
            "model": model,
            "variant": _variant(body),
        }
        named = Cost(provider=_label(provider), model=_label(model))
        if api.free:
            return Quote(billing, evolve(named, tokens=0, usd=0), "")
        bounds = bounds_of(api, body, folds)
        self._screen(bounds)
        if bounds.unpriced or (bounds.unbounded and api is other_api.OTHER):
            billing["unpriced"] = bounds.unpriced
        if bounds.unbounded:
            return Quote(billing, named, bounds.unbounded)
        tokens, usd = _most(bounds, ModelPrices.of(model, provider, self.prices))
        return Quote(billing, evolve(named, tokens=tokens, usd=usd), _lack(model, bounds, tokens))

    def _screen(self, bounds: Bounds) -> None:
        allowed = " ".join(f"{name} {_ALSO_CALLED.get(name, '')}" for name in self.inline).split()
        for name, said in bounds.side_effects.items():
            if name not in allowed:
                raise unsupported(
                    f"With {said}, the provider can change things out of the runtime's sight",
                    f" If it is safe to repeat, declare {name!r:.60} inline.",
                )
            _note(bounds, Kind.UNBOUNDED, name, said)
            bounds.unpriced.append(name)

    def cost(self, billing: Body, reply: Body) -> Cost:
        """Without tokens or dollars where those can't be told: they then count at the reserve."""
        api = _APIS[billing["endpoint"]]
        if api.free:
            return Cost(tokens=0, usd=0)
        usages = api.usage(reply)
        read, cached, written = (
            sum(usage.counts.get(key, 0) for usage in usages)
            for key in ("input_tokens", "cache_read_tokens", "output_tokens")
        )
        if not read:
            return Cost()  # Servers that count nothing fill in zeros.
        variant = {**billing["variant"], **_variant(reply["usage"]), **_variant(reply)}
        unsure = "unpriced" in billing or any(_unknown_counts(api, reply["usage"]))
        charges = [self._charge(billing, usage, variant, unsure=unsure) for usage in usages]
        served = reply.get("model")
        if isinstance(served, str) and billing["model"] not in self.prices:
            # A deployment or a gateway may serve another model than the request names.
            theirs = {**billing, "model": served}
            instead = [self._charge(theirs, usage, variant, unsure=unsure) for usage in usages]
            if _total(instead) > _total(charges):
                charges, billing = [(usd, False) for usd, _ in instead], theirs
        amounts = [usd for usd, _ in charges if usd is not None]
        usd = sum(amounts, Decimal(0)) if len(amounts) == len(charges) else None
        if type(stated := reply["usage"].get("cost")) in (int, float):  # As gateways do.
            usd = max(usd or Decimal(0), Decimal(str(stated)))
        return Cost(
            tokens=read + written,
            usd=usd,
            estimated=not all(exact for _, exact in charges),
            model=_label(billing["model"]),
            input_tokens=read,
            cached_tokens=cached,
            output_tokens=written,
        )

    def stream_cost(self, billing: Body, events: list[Body]) -> Cost:
        return self.cost(billing, _APIS[billing["endpoint"]].gather(events))

    def _charge(
        self, billing: Body, usage: Usage, variant: Variant, *, unsure: bool
    ) -> tuple[Decimal | None, bool]:
        """Also says whether that is exact. What isn't is charged high."""
        model = billing["model"]
        model_prices = ModelPrices.of(usage.model or model, billing["provider"], self.prices)
        if not unsure and (usd := model_prices.exact(usage.counts, variant)) is not None:
            return usd * usage.surcharge, usage.surcharge == 1
        usd = model_prices.highest(
            [usage.counts["input_tokens"]],
            usage.counts.get("output_tokens", 0),
            sum(usage.counts.get(key, 0) for key in ("web_searches", "storage_searches")),
            [variant],
            listed_searches=not unsure,
        )
        return None if usd is None else usd * usage.surcharge, False


def is_free(status: int, reply: Any) -> bool:
    """Whether an HTTP error says that nothing was charged. Azure charges for what it filters."""
    filtered = any(part.get("code") == "content_filter" for part in dicts_in(reply))
    return not filtered and (status in _OVERLOADED or (status < 500 and status not in _TIMED_OUT))


def unsupported(what: str, advice: str = "") -> Refusal:
    return refused(
        "a model",
        "call.unsupported",
        f"{what}, so the request was not sent. Send it with an ungoverned client, from a tool of "
        f'your own, declared with effect="write" if it changes anything.{advice}',
    )


def _most(bounds: Bounds, model_prices: ModelPrices) -> tuple[int | None, Decimal | None]:
    """The most tokens and dollars that a request within these bounds can cost."""
    window = model_prices.window
    read = window if bounds.input_tokens is None else bounds.input_tokens
    written = window if bounds.output_tokens is None else bounds.output_tokens
    found = window if bounds.search_tokens is None else bounds.search_tokens
    if read is None or written is None or found is None:
        return None, None
    # After each search the model may be asked again, and read all that it has by then.
    inputs = [read]
    for _ in range(min(bounds.searches, 10_000)):
        inputs.append(min(inputs[-1] + written + found, max(window or 2**40, read)))
    written *= bounds.choices * len(inputs)
    listed = not bounds.unpriced
    usd = model_prices.highest(
        inputs, written, bounds.searches, bounds.variants, listed_searches=listed
    )
    return min(sum(inputs) + written, 2**52), None if usd is None else usd * bounds.surcharge


def _total(charges: list[tuple[Decimal | None, bool]]) -> Decimal:
    return sum((usd for usd, _ in charges if usd), Decimal(0))


def _lack(model: str, bounds: Bounds, tokens: int | None) -> str:
    """Why a request has no reserve, and what to give, as the end of a sentence."""
    price = f"prices={{{model!r}: Price(input=..., output=..."
    if tokens is not None:
        return f'is for a model of unknown price. Give {price})}}, with "0" if it is free'
    if bounds.output_tokens is None:
        return f"has no output limit. Give it one, or give {price}, context_tokens=...)}}"
    return f"has input that isn't its own text. Give {price}, context_tokens=...)}}"


def _unknown_counts(api: Api, usage: Body) -> Iterator[str]:
    for part in dicts_in(usage):
        for name, value in part.items():
            if value and type(value) is int and name not in api.usage_fields:
                yield name


def _variant(fields: Body) -> dict[str, str]:
    return {key: fields[key] for key in ("service_tier", "speed") if type(fields.get(key)) is str}


def _label(name: str | None) -> str | None:
    return "".join(filter(str.isprintable, name or ""))[:LONGEST_LABEL] or None


class Prompt(NamedTuple):
    """What the bounds depend on in some items of a request."""

    api: Api
    size: int = 0
    """Those of two lists add up, since a comma and a space take as much room as the brackets."""
    kinds: tuple[str, ...] = ()
    with_tools: tuple[Body, ...] = ()

    def after(self, more: Any) -> "Prompt":
        items = list(dicts_in(more, _INSIDE_AN_ITEM))
        return Prompt(
            self.api,
            self.size + (size_of(more) if more else 0),
            tuple(dict.fromkeys([*self.kinds, *map(self.api.item_kind, items)])),
            (*self.with_tools, *(item for item in items if "tools" in item or "tool" in item)),
        )


def bounds_of(api: Api, body: Body, folds: Folds[Prompt] | None = None) -> Bounds:
    """Read all of a request for what it can cost or change. What is unknown counts high."""
    given = body.get(api.prompt)
    if folds and type(given) is list and given:
        prompt = folds.fold(Prompt(api), given, Prompt.after)
    else:
        prompt = Prompt(api).after(given)
    size = size_of({**body, api.prompt: []}) - len("[]") + prompt.size if given else size_of(body)
    bounds = Bounds(size + _TEMPLATE_TOKENS)
    for name, value in body.items():
        if name not in api.fields and value is not None:
            bounds.unpriced.append(name)
        elif value:
            _note(bounds, api.fields[name], name, f"{name}=")
    for name in prompt.kinds:
        if name not in api.items:
            bounds.unpriced.append(name)
        _note(bounds, api.items.get(name, Kind.HIDDEN_INPUT), name, f"the item {name!r:.60}")
    tools = list(tools_in(body, prompt.with_tools))
    bounds.add_input(_TOOL_PROMPT_TOKENS if tools or body.get("functions") else 0)
    priced = []
    for tool in tools:
        name = family(api.tool_kind(tool))
        kind = api.tools.get(name, Kind.SIDE_EFFECT)
        _note(bounds, kind, name, f"the tool {name!r:.60}")
        priced += [tool] if kind is Kind.PRICED else []
    api.bounds(body, priced, bounds)
    return bounds


def tools_in(body: Body, items: Iterable[Body]) -> Iterator[Body]:
    """Items can declare tools too, and one tool can hold others."""
    places = [body.get("tools"), *(item.get(key) for item in items for key in ("tools", "tool"))]
    for found in dicts_in(places, _AROUND_A_TOOL):
        if "type" in found or not found.keys() & {*_AROUND_A_TOOL, "remove"}:
            yield found


def family(tool_type: str) -> str:
    """A tool's type without its date."""
    return _DATE.sub("", tool_type)


def _note(bounds: Bounds, kind: Kind, name: str, said: str) -> None:
    if kind is Kind.HIDDEN_INPUT:
        bounds.add_input(None)
    elif kind is Kind.UNBOUNDED:
        bounds.unbounded = f"has {said}, with which the provider does as much as it sees fit"
    elif kind is Kind.SIDE_EFFECT:
        bounds.side_effects[name] = said
