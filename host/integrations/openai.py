"""`govern` for the `openai` client: chat completions, responses and embeddings."""

from collections.abc import Iterable
from typing import TypeVar

from affidavit.extras import needs

needs("openai", "openai")
needs("genai_prices", "openai")

import openai  # noqa: E402

from affidavit.integrations.clients.sdks import governed_alone  # noqa: E402
from affidavit.integrations.prices import Price, Prices  # noqa: E402

__all__ = ["Price", "govern"]

C = TypeVar("C", bound=openai.OpenAI | openai.AsyncOpenAI)


def govern(
    client: C, *, prices: Prices | None = None, name: str = "openai", inline: Iterable[str] = ()
) -> C:
    """A copy of `client` whose requests are recorded model calls. List it in a step's `tools=`.

    `prices` come before those of `genai-prices`. Its tools are called `name` and `name_stream`.
    `inline` names the model's tools that are no `af.tool`, and are safe to run again.
    """
    return governed_alone(client, "openai", name, prices, inline)
