"""All that users' programs are written against, one fact to a line.

    python tests/compatibility/surface.py > tests/compatibility/interface.txt

Run that after adding to the interface. In the diff, an old line may only gain what is optional.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import attrs
import click

import affidavit as af
from affidavit.cli.main import cli, invoke
from affidavit.contracts.record.events import EVENT_CLASSES
from affidavit.contracts.refusals import CODES

MODULES = [
    "affidavit",
    "affidavit.schemas",
    "affidavit.testing",
    *(
        f"affidavit.integrations.{name}"
        for name in "anthropic langgraph mcp openai openai_agents otel prices pydantic_ai".split()  # noqa: SIM905
    ),
]
INTERNAL = """
    Cost.exceeds Determinism.violations Policy.lacks_coverage Retry.pause_after RedactionRule.spans
    Remote.only_cpus RayExecutor.start Refusal.of
    Flow.dataset_problems Flow.loaded_from Flow.problems Flow.program
    Limits.check_payload Limits.check_plan Limits.past_events Limits.past_payload
    Tracing.began Tracing.content Tracing.entered Tracing.happened
    Governance.before_output_process Governance.get_durable_operation_backend
    Governance.get_wrapper_toolset Governance.in_durable_context Governance.wrap_model_request
"""
"""Members that only the runtime or a framework calls. The manual names none of them."""
FLOWS = ("format1/refund.py", "format2/shop.py")
SESSION = typing.get_type_hints(af.Context.session.fget)["return"]
TRANSCRIPT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
COMMANDS = """
    init
    plan refund.py
    run refund.py --input order_id=A-1001 --run-id paid
    run refund.py --input order_id=A-1002 --run-id rejected
    list
    show rejected
    show nothing
    why paid~payment
    replay paid
    replay --all --flow refund.py
    diff paid rejected
    rejudge rejected --policy policy.json
    observe chat.json
    audit
    export paid --out paid.zip
    verify paid.zip
    archive --out archive
    backup --out backup
    sql "SELECT 1"
    erase rejected
    quota set daily --usd 1 --period day --per customer
    run shop.py:parent --run-id asks --session chat --label customer=42
    requests
    upgrade shop.py:parent
    approve asks --argument cents=1
    signal asks paid 1
    signal --session chat paid 1
    resume-all shop.py:parent
    show asks
    session chat
    spend --by label:customer
    quota list
    quota remove daily
    experiment shop.py:parent --calls 9
    confirm-restore
    move --to moved
"""
USERS_OWN = {
    "outputs",
    "inputs",
    "arguments",
    "result",
    "payload",
    "packages",
    "labels",
    "recorded",
    "replayed",
}


def shown(default):
    if default is attrs.NOTHING:  # It comes from a factory.
        return "..."
    if isinstance(default, enum.Enum):
        return repr(default.value)
    plain = isinstance(default, str | int | float | tuple | None) or default is af.NOT_REPORTED
    return repr(default) if plain and "<" not in repr(default) else "..."


def signature(function):
    """Without annotations, which may be written better, and which Pythons print differently."""
    parts, marked = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name.startswith("_") and parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not marked:
            parts.append("*")
        marked |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        text += "/" * (parameter.kind is parameter.POSITIONAL_ONLY)
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        parts += [] if parameter.name in ("self", "cls") else [text + default]
    awaited = " awaited" if inspect.iscoroutinefunction(function) else ""
    return f"({', '.join(parts)}){awaited}"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("affidavit")


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield f"{name} = {' '.join(f'{member.name}:{member.value}' for member in cls)}"
        return
    fields = [field.name for field in attrs.fields(cls)] if attrs.has(cls) else []
    made_by_users = cls not in (af.Runtime, af.SyncRuntime, af.Context, SESSION)
    if made_by_users and (dataclasses.is_dataclass(cls) or is_ours(cls.__init__) or fields):
        yield name + signature(cls.__init__)
    else:
        yield name
    own = {
        key: one for base in cls.__mro__[::-1] if is_ours(base) for key, one in vars(base).items()
    }
    for key, member in sorted(own.items()):
        if key.startswith("_") or key in fields or f"{cls.__name__}.{key}" in INTERNAL.split():
            continue
        if isinstance(member, property):
            yield f"{name}.{key}"
        elif inspect.isroutine(member):
            yield f"{name}.{key}{signature(getattr(cls, key))}"


def records_within(roots):
    """These attrs classes, and those that their fields hold."""
    found, waiting = {}, list(roots)
    while waiting:
        hint = waiting.pop()
        waiting += typing.get_args(hint)
        if isinstance(hint, type) and attrs.has(hint) and hint not in found:
            found[hint] = None
            waiting += typing.get_type_hints(hint).values()
    return sorted(found, key=lambda cls: (cls.__name__, cls.__module__))


def enums_within(records):
    hints = [hint for cls in records for hint in typing.get_type_hints(cls).values()]
    parts = {part for hint in hints for part in (hint, *typing.get_args(hint))}
    return sorted((part for part in parts if isinstance(part, enum.EnumType)), key=repr)


def python():
    exported = []
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, thing = (
                f"{module.__name__}.{key}".replace("affidavit", "af"),
                getattr(module, key),
            )
            if thing in exported:
                yield name
            elif isinstance(thing, type):
                yield from members(name, thing)
            else:
                yield name + (signature(thing) if inspect.isfunction(thing) else "")
            exported.append(thing)
    yield from members("ctx.session", SESSION)
    for cls in (records := records_within(exported)):
        if cls not in exported:
            yield f"fields of {cls.__name__}: {' '.join(f.name for f in attrs.fields(cls))}"
    for cls in enums_within(records):
        if cls not in exported:
            yield f"values of {cls.__name__}: {' '.join(member.value for member in cls)}"
    plugin = importlib.import_module("affidavit.testing.plugin")
    yield f"pytest fixtures: {' '.join(plugin.__all__)}"


def flags():
    def described(parameter):
        if isinstance(parameter, click.Argument):
            return parameter.name.upper() + "?" * (not parameter.required)
        choices = getattr(parameter.type, "choices", ())
        value = "" if parameter.is_flag else "=" + "|".join(map(str, choices))
        marks = "!" * parameter.required + "..." * parameter.multiple
        return "/".join(parameter.opts + parameter.secondary_opts) + value + marks

    for name, command in cli.commands.items():
        yield f"affidavit {name} {' '.join(map(described, command.params))}"
        for word, inner in getattr(command, "commands", {}).items():
            yield f"affidavit {name} {word} {' '.join(map(described, inner.params))}"


def variables():
    """Those of the limits are named after `af.Limits`."""
    sources = (file.read_text("utf-8") for file in Path(af.__file__).resolve().parent.rglob("*.py"))
    found = {name for source in sources for name in re.findall(r'"(AFFIDAVIT_\w+)"', source)}
    return f"environment: {' '.join(sorted(found))}"


def keys(trees):
    """Those of all these objects, and of the lists of objects among them, as `a b{c d}`."""
    parts = {}
    for tree in trees:
        for item in tree if isinstance(tree, list) else [tree]:
            for key, part in item.items() if isinstance(item, dict) else ():
                parts.setdefault(key, []).append(None if key in USERS_OWN else part)
    named = (f"{key}{{{keys(parts[key])}}}".removesuffix("{}") for key in sorted(parts))
    return " ".join(named)


def json_fields():
    """From what the commands really print, with their exit statuses. It fills the folder."""
    for flows in FLOWS:
        shutil.copy(Path(__file__).parent / flows, ".")
    Path("policy.json").write_text('{"on_failure": "reject"}')
    Path("chat.json").write_text(json.dumps({"messages": TRANSCRIPT}))
    for line in COMMANDS.strip().splitlines():
        with tempfile.TemporaryFile("w+") as printed:
            kept = os.dup(1)
            os.dup2(printed.fileno(), 1)
            with contextlib.ExitStack() as streams:
                status = invoke([*shlex.split(line), "--json"], streams)
            sys.stdout.flush()
            os.dup2(kept, 1)
            printed.seek(0)
            found = keys([json.load(printed)])
        yield f"json of `{line.strip()}`, exit {status}: {found}"


def views(store):
    with af.open_sync_runtime(store) as runtime:
        query = (
            "SELECT table_name, string_agg(column_name || ' ' || data_type, ', ' "
            "ORDER BY ordinal_position) FROM information_schema.columns GROUP BY 1 ORDER BY 1"
        )
        yield from (f"sql {name}: {columns}" for name, columns in runtime.sql(query).rows)


def stored_name(cls):
    return cls.kind if cls in EVENT_CLASSES.values() else cls.__name__


def record():
    """A field at its default is left out of an event, so the defaults are part of the format."""
    for cls in (records := records_within(EVENT_CLASSES.values())):
        yield f"stored {stored_name(cls)}{signature(cls.__init__)}"
    for cls in enums_within(records):
        yield f"stored {cls.__name__}: {' '.join(member.value for member in cls)}"


def surface():
    yield from python()
    yield from flags()
    yield variables()
    yield from (f"refusal {code}: {gate} {kind}" for code, (gate, kind) in sorted(CODES.items()))
    yield from record()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield from json_fields()
        yield from views("moved")


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.startswith("AFFIDAVIT_")]:
        del os.environ[variable]
    print(*surface(), sep="\n")
