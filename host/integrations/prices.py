"""What a model call can cost and what it did cost, by the user's prices or `genai-prices`.

Only the data bundled with that package is read: nothing here starts its updater. A model with no
known price gets `usd=None`, which a budget never takes for free.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from attrs import field, frozen

from affidavit.contracts.budgets import Cost
from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs

needs("genai_prices", "prices")

from genai_prices import types as listed  # noqa: E402
from genai_prices.data_snapshot import get_snapshot  # noqa: E402

__all__ = ["Price"]

_MILLION = 1_000_000


def _rate(given: Decimal | str | int) -> Decimal:
    rate = Cost(usd=given).usd
    if rate is None:
        raise Refusal("budget.invalid", 'A price can\'t be None. Give "0" if it is free.')
    return rate


def _optional_rate(given: Decimal | str | int | None) -> Decimal | None:
    return Cost(usd=given).usd


def _tokens(given: int | None) -> int | None:
    return Cost(tokens=given).tokens


@frozen(kw_only=True)
class Price:
    """A model's price in dollars for a million tokens. Cached input costs `input` unless stated.

    `context_tokens` is the most that the model reads, and the most that it writes, in one call.
    """

    input: Decimal = field(converter=_rate)
    output: Decimal = field(converter=_rate)
    cache_read: Decimal | None = field(default=None, converter=_optional_rate)
    cache_write: Decimal | None = field(default=None, converter=_optional_rate)
    context_tokens: int | None = field(default=None, converter=_tokens)


Prices = Mapping[str, Price]
"""The user's own prices, by the model's name as requests give it."""


def checked(prices: Prices | None) -> Prices:
    """A copy of what the user gave as `prices=`, or a refusal."""
    if prices is None:
        return {}
    if not isinstance(prices, Mapping) or not all(isinstance(p, Price) for p in prices.values()):
        raise Refusal(
            "option.invalid",
            f"prices={prices!r:.80} is not valid. Map each model's name to a Price, as in "
            '{"my-model": Price(input="0.50", output="1.50")}.',
        )
    return dict(prices)


def provider_at(url: str) -> str | None:
    """The provider whose API is at `url`, if it is a known one."""
    return next((p.id for p in get_snapshot().providers if re.match(p.api_pattern, url)), None)


def context_of(model: str, *, provider: str | None, prices: Prices | None = None) -> int | None:
    """The model's context window in tokens, if it is known."""
    if prices and model in prices and prices[model].context_tokens is not None:
        return prices[model].context_tokens
    found = _listed(model, provider)
    return None if found is None else found.context_window


def reserve_for(
    model: str,
    *,
    provider: str | None,
    input_tokens: int | None,
    output_tokens: int | None,
    prices: Prices | None = None,
    variant: Mapping[str, str] | None = None,
    choices: int = 1,
) -> Cost:
    """The most that a call within these bounds can cost, at the dearest rate for each direction.

    A bound of `None` stands for the context window. If that is unknown too, so is the reserve.
    `output_tokens` is for each of `choices`. `variant` is such as `{"service_tier": "priority"}`.
    """
    window = context_of(model, provider=provider, prices=prices)
    read = window if input_tokens is None else input_tokens
    written = window if output_tokens is None else output_tokens
    if read is None or written is None:
        return Cost()
    written *= choices
    price = _price(model, provider, prices, variant)
    if price is None:
        return Cost(tokens=read + written)
    usd = read * max(_rates(price, read, output=False), default=Decimal(0))
    usd += written * max(_rates(price, read, output=True), default=Decimal(0))
    return Cost(tokens=read + written, usd=usd / _MILLION + _fee(price))


def cost_of(
    model: str,
    *,
    provider: str | None,
    input_tokens: int,
    output_tokens: int,
    prices: Prices | None = None,
    variant: Mapping[str, str] | None = None,
    **details: int,
) -> Cost:
    """What this usage costs. `input_tokens` includes the cached ones.

    `details` are the other counts of `genai_prices.Usage`, such as `cache_read_tokens`.
    """
    tokens = input_tokens + output_tokens
    price = _price(model, provider, prices, variant)
    if price is None:
        return Cost(tokens=tokens, estimated=True)
    usage = listed.Usage(input_tokens=input_tokens, output_tokens=output_tokens, **details)
    try:
        return Cost(tokens=tokens, usd=price.calc_price(usage)["total_price"])
    except ValueError:
        # Counts that contradict each other, such as more cached tokens than input tokens.
        return Cost(tokens=tokens, estimated=True)


def _listed(model: str, provider: str | None) -> listed.ModelInfo | None:
    try:
        return get_snapshot().find_provider_model(model, None, provider, None)[1]
    except LookupError:
        return None


def _price(
    model: str, provider: str | None, prices: Prices | None, variant: Any
) -> listed.ModelPrice | None:
    if prices and (own := prices.get(model)):
        return listed.ModelPrice(
            input_mtok=own.input,
            output_mtok=own.output,
            cache_read_mtok=own.cache_read,
            cache_write_mtok=own.cache_write,
        )
    found = _listed(model, provider)
    if found is None:
        return None
    price = found.get_prices(datetime.now(UTC), variant)
    # An entry with no rates doesn't say whether the model is free or merely unpriced.
    return price if any(rate is not None for rate in vars(price).values()) else None


def _rates(price: listed.ModelPrice, input_tokens: int, *, output: bool) -> Iterator[Decimal]:
    for key, rate in vars(price).items():
        if rate is None or not key.endswith("_mtok") or key.startswith("output") != output:
            continue
        if isinstance(rate, listed.TieredPrices):
            yield rate.base
            yield from (tier.price for tier in rate.tiers if tier.start <= input_tokens)
        else:
            yield rate


def _fee(price: listed.ModelPrice) -> Decimal:
    """What some providers charge for each request, whatever its size."""
    return price.calc_price(listed.Usage(input_tokens=0, output_tokens=0))["total_price"]
