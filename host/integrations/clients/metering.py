"""The two tools behind a governed client, and what their calls reserve and cost."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn, cast

import httpx2
from attrs import frozen

from affidavit.contracts.budgets import Cost
from affidavit.contracts.calls import ToolError
from affidavit.contracts.refusals import Refusal
from affidavit.declaring.tools import tool
from affidavit.integrations.clients.dialect import Body, Dialect, Endpoint, Event
from affidavit.integrations.clients.exchange import Exchange, parsed
from affidavit.integrations.own_tools import identified_by
from affidavit.integrations.prices import Prices, cost_of, provider_at, reserve_for

_FREE = Cost(tokens=0, usd=0)


@frozen
class Meter:
    dialect: Dialect
    prices: Prices

    def billing(self, url: httpx2.URL, endpoint: Endpoint, body: Body) -> Body:
        """At an address that no known provider has, a gateway to the SDK's own is assumed."""
        return {
            "endpoint": endpoint.path,
            "provider": provider_at(str(url)) or self.dialect.provider,
            "model": str(body.get("model", "")),
            "variant": _variant(body),
        }

    def reserve(self, billing: Body, body: Body) -> Cost:
        bounds_of = self.dialect.at(billing["endpoint"]).bounds
        if bounds_of is None:
            return _FREE
        if (bounds := bounds_of(body)) is None:
            return Cost()
        return reserve_for(
            billing["model"],
            provider=billing["provider"],
            input_tokens=bounds.input_tokens,
            output_tokens=bounds.output_tokens,
            choices=bounds.choices,
            prices=self.prices,
            variant=billing["variant"],
        )

    def cost(self, billing: Body, reply: Body) -> Cost:
        endpoint = self.dialect.at(billing["endpoint"])
        if endpoint.bounds is None:
            return _FREE
        usage = endpoint.usage(reply)
        if not usage["input_tokens"]:
            # Servers that count nothing fill in zeros.
            return Cost()
        return cost_of(
            billing["model"],
            provider=billing["provider"],
            prices=self.prices,
            variant={**billing["variant"], **_variant(reply["usage"]), **_variant(reply)},
            **usage,
        )

    def unreserved(self, billing: Body, body: Body) -> Refusal:
        """Why a request has no reserve, in terms of the request."""
        model, bounds_of = billing["model"], self.dialect.at(billing["endpoint"]).bounds
        bounds = bounds_of(body) if bounds_of else None
        price = f"govern(client, prices={{{model!r}: Price(input=..., output=..."
        if bounds is None:
            cause = (
                "has the provider search or repeat work as it sees fit. Send it from a model tool "
                "of your own, with a reserve"
            )
        elif self.reserve(billing, body).tokens is not None:
            cause = f'is for a model of unknown price. Use {price})}}), with "0" if it is free'
        elif bounds.output_tokens is None:
            cause = f"has no output limit. Give it one, or use {price}, context_tokens=...)}})"
        else:
            cause = f"has input that isn't its own text. Use {price}, context_tokens=...)}})"
        return Refusal(
            "budget.unreserved",
            f"A budget needs the most that a call can cost, but this request to {model!r} {cause}.",
        )


def _variant(fields: Body) -> dict[str, str]:
    return {key: fields[key] for key in ("service_tier", "speed") if type(fields.get(key)) is str}


def tools_for(name: str, meter: Meter) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A tool for whole replies, and one for streams, whose first chunk is the response's head."""

    def reserve(body: Body, exchange: Exchange) -> Cost:
        return meter.reserve(exchange.billing, body)

    def reply_cost(reply: Body) -> Cost:
        return meter.cost(reply["billing"], reply["body"])

    def stream_cost(chunks: list[Event]) -> Cost:
        billing = chunks[0]["billing"]
        return meter.cost(billing, meter.dialect.at(billing["endpoint"]).gather(chunks[1:]))

    def simulate() -> NoReturn:
        raise ToolError(f"A dry run has no reply to make up for {name!r}. Give it a simulator.")

    async def whole(endpoint: str, body: Body, exchange: Exchange) -> Body:
        async with exchange.opened() as response:
            await response.aread()
        return {**exchange.head(response), **parsed(response.text, "body")}

    async def stream(endpoint: str, body: Body, exchange: Exchange) -> AsyncGenerator[Event, None]:
        async with exchange.opened() as response:
            yield exchange.head(response)
            source = aiter(httpx2.EventSource(response, max_event_size=None))
            async with aclosing(cast(AsyncGenerator[Any, None], source)) as events:
                async for event in events:
                    yield exchange.event(event)

    model = partial(tool, effect="model", reserve=reserve, unrecorded="exchange", simulate=simulate)
    return (
        identified_by(model(name=name, cost=reply_cost)(whole), "a client"),
        identified_by(model(name=f"{name}_stream", cost=stream_cost)(stream), "a client"),
    )
