"""`govern` for the `anthropic` client: messages, whole or streamed."""

from collections.abc import Iterable
from typing import TypeVar

from affidavit.extras import needs

needs("anthropic", "anthropic")
needs("genai_prices", "anthropic")

import anthropic  # noqa: E402

from affidavit.integrations.clients.sdks import governed_alone  # noqa: E402
from affidavit.integrations.prices import Price, Prices  # noqa: E402

__all__ = ["Price", "govern"]

C = TypeVar("C", bound=anthropic.Anthropic | anthropic.AsyncAnthropic)


def govern(
    client: C, *, prices: Prices | None = None, name: str = "anthropic", inline: Iterable[str] = ()
) -> C:
    """A copy of `client` whose requests are recorded model calls. List it in a step's `tools=`.

    `prices` come before those of `genai-prices`. Its tools are called `name` and `name_stream`.
    `inline` names the model's tools that are no `af.tool`, and are safe to run again.
    """
    return governed_alone(client, "anthropic", name, prices, inline)
