"""Arguments and options for the commands to declare."""

import getpass
import math
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import click

from affidavit.contracts.budgets import DIMENSIONS
from affidavit.defaults import BACKENDS

_F = TypeVar("_F", bound=Callable[..., Any])

DEFAULT_STORE = ".affidavit"
DEFAULT_TENANT = "default"
STORE_VARIABLE = "AFFIDAVIT_STORE"
TABLE_ROWS = 50
_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}
"""There is no `m`: whoever meant months would erase all but the last few minutes."""
_AGE = re.compile(rf"([0-9]+) ?({'|'.join(_UNITS)})")
_AGES = "an age such as 90s, 15min, 12h, 7d or 8w"

run_argument = click.argument("run", metavar="RUN")
flow_option = click.option(
    "--flow",
    "target",
    metavar="FLOW",
    help="The flow to load. Default: the recorded one, if it is under the working directory.",
)
input_option = click.option(
    "--input",
    "pairs",
    metavar="KEY=VALUE",
    multiple=True,
    help="One input, read by its parameter's type. Lists and objects are JSON.",
)
inputs_option = click.option(
    "--inputs", "file", metavar="FILE", help="A JSON or TOML file of inputs. --input overrides it."
)
all_option = click.option(
    "--all", "everything", is_flag=True, help="Leave nothing out, and shorten nothing."
)


def label_pairs(
    _: click.Context, __: click.Parameter, given: tuple[str, ...]
) -> dict[str, str] | None:
    labels: dict[str, str] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter("Give KEY=VALUE, such as customer=42.")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{key!r:.80} is given two values, and a run has only one.")
    return labels or None


def label_option(text: str) -> Callable[[_F], _F]:
    words = f"{text}; repeat it for several."
    return click.option(
        "--label", "labels", metavar="KEY=VALUE", multiple=True, callback=label_pairs, help=words
    )


def finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a number.")
    return value


# These two reach a command through its `Invocation`.
backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    help="The event loop. Default: the run's own, else asyncio if the flow uses it, else trio.",
)
settle_option = click.option(
    "--settle-seconds",
    type=click.FloatRange(0),
    callback=finite,
    metavar="SECONDS",
    help="How long a write that was cut may still land. Default: 10.",
)


def _os_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid {os.getuid()}"


by_option = click.option(
    "--by", metavar="NAME", default=_os_user, help="Who decides. Default: your user name."
)


def ago(text: str) -> datetime:
    if not (age := _AGE.fullmatch(text.strip())):
        raise click.BadParameter(f"{text!r:.80} is not {_AGES}.")
    try:
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    except (OverflowError, ValueError):
        raise click.BadParameter(f"{text!r:.80} is before year 1. Give a smaller age.") from None


def age_or_moment(text: str) -> datetime:
    """A moment is local unless it has a zone."""
    if _AGE.fullmatch(text.strip()):
        return ago(text)
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r:.80} is not a time. Give 2025-01-31, 2025-01-31T09:00Z, or {_AGES}."
        ) from None


request_option = click.option(
    "--request",
    metavar="ID",
    help="The request, as `show` prints it. Needed unless it is the only one that the run has had.",
)


def _flag(dimension: str) -> str:
    return "--" + dimension.replace("_", "-")


def limit_options(function: _F) -> _F:
    for dimension in reversed(DIMENSIONS):
        kind = {"seconds": float, "usd": str}.get(dimension, int)
        words = f"The new limit of {dimension.replace('_', ' ')}."
        function = click.option(_flag(dimension), type=kind, metavar="N", help=words)(function)
    return function


def number_option(name: str, kind: Any, default: float, text: str) -> Callable[[_F], _F]:
    return click.option(
        name, type=kind, default=default, show_default=True, callback=finite, metavar="N", help=text
    )


def shared_options() -> list[click.Option]:
    return [
        click.Option(
            ["--store"],
            metavar="STORE",
            envvar=STORE_VARIABLE,
            default=DEFAULT_STORE,
            help=f"A folder or a PostgreSQL URL. Default: ${STORE_VARIABLE}, else {DEFAULT_STORE}.",
        ),
        click.Option(["--tenant"], metavar="NAME", default=DEFAULT_TENANT, help="Whose runs."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."),
    ]
