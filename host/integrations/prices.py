"""What a model's tokens and searches cost, by the user's prices or `genai-prices`.

Only the data bundled with that package is read: nothing here starts its updater. A model with no
known price gets `usd=None`, which a budget never takes for free.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal

from attrs import field, frozen

from affidavit.contracts.budgets import Cost
from affidavit.contracts.refusals import Refusal
from affidavit.extras import needs

needs("genai_prices", "prices")

from genai_prices import types as listed  # noqa: E402
from genai_prices.data_snapshot import get_snapshot  # noqa: E402

__all__ = ["Price"]

_MILLION = 1_000_000
_SEARCHES = ("web_searches", "storage_searches")
_UNLISTED_SEARCH_USD = Decimal("0.05")
"""For a search whose price isn't known. OpenAI and Anthropic list a cent."""
_ORDINARY = ("auto", "default", "flex", "on_demand", "standard", "standard_only")
"""The tiers and speeds that cost no more than the plain price."""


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


def checked(prices: Prices | None) -> dict[str, Price]:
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


@frozen
class ModelPrices:
    """One model's prices, in each of its variants."""

    listing: listed.ModelInfo | None
    own: Price | None

    @classmethod
    def of(cls, model: str, provider: str | None, prices: Prices) -> "ModelPrices":
        try:
            listing = get_snapshot().find_provider_model(model, None, provider, None)[1]
        except LookupError:
            listing = None
        return cls(listing, prices.get(model))

    @property
    def window(self) -> int | None:
        """The context window in tokens, if it is known."""
        own = self.own and self.own.context_tokens
        return own or (self.listing.context_window if self.listing else None)

    def exact(self, counts: Mapping[str, int], variant: Mapping[str, str]) -> Decimal | None:
        """`None` if the prices don't cover all of it."""
        price = self._price(variant)
        if price is None or not self._knows(variant):
            return None
        if any(counts.get(key) and _search_rate(price, key) is None for key in _SEARCHES):
            return None
        try:
            return price.calc_price(listed.Usage(**counts))["total_price"]
        except ValueError:  # Counts that contradict each other, such as more cached than read.
            return None

    def highest(
        self,
        inputs: Sequence[int],
        output_tokens: int,
        searches: int,
        variants: Sequence[Mapping[str, str]],
        *,
        listed_searches: bool = True,
    ) -> Decimal | None:
        """At the highest rate for each direction. `inputs` has the size of each prompt."""
        if not all(map(self._knows, variants)):
            variants = [{}, *self._variants()]
        totals = []
        for price in map(self._price, variants):
            if price is None:
                return None
            read, written = (_top_rate(price, max(inputs), output=side) for side in (False, True))
            fee = max(filter(None, (_search_rate(price, key) for key in _SEARCHES)), default=None)
            fee = fee if fee and listed_searches else _UNLISTED_SEARCH_USD
            per_request = price.calc_price(listed.Usage(input_tokens=0, output_tokens=0))
            tokens = (sum(inputs) * read + output_tokens * written) / _MILLION
            totals.append(tokens + searches * fee + per_request["total_price"])
        return max(totals)

    def _variants(self) -> list[Mapping[str, str]]:
        listing = None if self.own else self.listing
        return [variant.when for variant in (listing and listing.price_variants) or ()]

    def _knows(self, variant: Mapping[str, str]) -> bool:
        return all(
            value in _ORDINARY or {key: value} in self._variants() for key, value in variant.items()
        )

    def _price(self, variant: Mapping[str, str]) -> listed.ModelPrice | None:
        if own := self.own:
            return listed.ModelPrice(
                input_mtok=own.input,
                output_mtok=own.output,
                cache_read_mtok=own.cache_read,
                cache_write_mtok=own.cache_write,
            )
        price = self.listing and self.listing.get_prices(datetime.now(UTC), variant)
        # An entry with no rates doesn't say whether the model is free or merely unpriced.
        return price if price and any(rate is not None for rate in vars(price).values()) else None


def _search_rate(price: listed.ModelPrice, key: str) -> Decimal | None:
    rate = vars(price).get(f"{key}_kcount")
    return rate / 1000 if isinstance(rate, Decimal) else None


def _top_rate(price: listed.ModelPrice, input_tokens: int, *, output: bool) -> Decimal:
    rates = [Decimal(0)]
    for key, rate in vars(price).items():
        if rate is None or not key.endswith("_mtok") or key.startswith("output") != output:
            continue
        if isinstance(rate, listed.TieredPrices):
            rates += rate.base, *(tier.price for tier in rate.tiers if tier.start <= input_tokens)
        else:
            rates.append(rate)
    return max(rates)
