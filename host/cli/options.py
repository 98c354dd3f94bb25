"""Arguments and options that several commands take."""

import getpass
import math
import os

import click

from affidavit.declaring.backends import BACKENDS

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
