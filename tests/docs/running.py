"""Running a page's blocks in order, in one namespace and one folder.

| Language | Is |
|---|---|
| `python` | Executed, with `await` allowed, and saved too if its first line is `# NAME.py` |
| | Run as a script instead, if it has a `__main__` part |
| | Each `print(...)  # words` must print those words, and each `test_` function must pass |
| `sh` | Run by bash. It must succeed, or else print the `text` block that directly follows it |
| `toml` | Saved as flow.toml, and planned as a manifest |
| `json`, `sql` | Parsed; run by DuckDB, where it must find a row |

`settings/NAME.py`, if there is one, starts the namespace of the page NAME.md. A Python block that
opens no runtime finds one as `runtime`. `/mnt/` stands for a folder beside the page's own.
"""

import ast
import doctest
import inspect
import io
import json
import os
import re
import sys
from contextlib import AsyncExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType

import anyio
import duckdb

import affidavit as af
from tests.docs.pages import blocks_of

SETTINGS = Path(__file__).parent / "settings"
_VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d": "TIME",
    r"<?\b[\d.]+ (µs|ms|s)\b": "DURATION",
    r"\b[0-9a-f]{8,}\b": "ID",
}


def around(words):
    """Marks `async def _(page, block)` of a setting, which runs the one block that has `words`.

    `page` is the namespace. `await block(**names)` adds names to it and runs the block, and for
    `sh`, `await block(status=N)` expects that exit status.
    """

    def mark(hook):
        hook.__globals__.setdefault("HOOKS", {})[words] = hook
        return hook

    return mark


class Reader:
    def __init__(self, path, request, replacing=()):
        self._path, self._request = path, request
        self._blocks = blocks_of(path)
        self._done = set()
        patch, outside = map(request.getfixturevalue, ("monkeypatch", "tmp_path"))
        self._replacing = {"/mnt/": f"{outside}/", **dict(replacing)}
        (outside / "page").mkdir()
        patch.chdir(outside / "page")
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        for name in ("AFFIDAVIT_STORE", "AFFIDAVIT_PAYLOADS", "AFFIDAVIT_RAY"):
            patch.delenv(name, raising=False)
        # So that neither framework calls home.
        patch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")
        patch.setenv("LANGSMITH_TRACING", "false")
        self._page = ModuleType(f"page_{path.stem}")
        vars(self._page).update(af=af, HOOKS={})
        patch.setitem(sys.modules, self._page.__name__, self._page)

    async def follow(self, *, leaving_out):
        if (setting := SETTINGS / f"{self._path.stem}.py").exists():
            await self._execute(setting.read_text(encoding="utf-8"), setting)
        hooks = {self._block_with(words): hook for words, hook in self._page.HOOKS.items()}
        for block in self._blocks:
            if block.key not in leaving_out:
                try:
                    await self._run_within(hooks.get(block), block)
                except Exception as error:
                    error.add_note(f"In the block at {block}.")
                    raise

    def _block_with(self, words):
        found = [block for block in self._blocks if words in block.text]
        assert len(found) == 1, f"{len(found)} blocks of {self._path.name} have {words!r}"
        return found[0]

    async def _run_within(self, hook, block):
        async with AsyncExitStack() as stack:
            opens_its_own = re.search(r"open_runtime|__main__", block.text)
            may_use_one = block.language == "python" and (hook or "runtime" in block.text)
            if may_use_one and not opens_its_own:
                self._page.runtime = await stack.enter_async_context(af.open_runtime())
            run = partial(self._run, block)
            await (hook(self._page, run) if hook else run())
        assert block in self._done, "its setting did not run it to its end"

    async def _run(self, block, **options):
        text = block.text
        for old, new in self._replacing.items():
            text = text.replace(old, new)
        match block.language:
            case "python":
                await self._python(block, text, options)
            case "sh":
                await _shell(text, block.output, **options)
            case "toml":
                Path("flow.toml").write_text(text, encoding="utf-8")
                await af.plan(af.load_flow("flow.toml"))
            case "json":
                json.loads(text)
            case "sql":
                with duckdb.connect() as connection:
                    assert connection.sql(text).fetchall()
            case other:
                raise AssertionError(f"Nothing runs {other!r}. If it is no code, mark it `text`.")
        self._done.add(block)

    async def _python(self, block, text, names):
        vars(self._page).update(names)
        source, file = "\n" * block.line + text, block.path
        named = re.match(r"# (\w+\.py)\n", text)
        if named or "__main__" in text:
            source, file = text, Path(named[1] if named else "script.py").absolute()
            file.write_text(text, encoding="utf-8")
            self._page.__file__ = str(file)
        if "__main__" in text:
            printed = await _output_of([sys.executable, file], status=0)
        else:
            with redirect_stdout(io.StringIO()) as stream:
                await self._execute(source, file)
            printed = stream.getvalue()
        if promised := re.findall(r"print\(.*\)  # (.+)", text):
            assert printed.splitlines() == promised, printed
        for name in re.findall(r"^def (test_\w+)", text, re.MULTILINE):
            await self._test(getattr(self._page, name))

    async def _execute(self, source, file):
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code = compile(source, str(file), "exec", flags, dont_inherit=True)
        if inspect.iscoroutine(pending := eval(code, vars(self._page))):
            await pending

    async def _test(self, test):
        own = vars(self._page)
        fixtures = [
            own[name] if name in own else self._request.getfixturevalue(name)
            for name in inspect.signature(test).parameters
        ]
        await anyio.to_thread.run_sync(test, *fixtures)


async def _shell(text, shown, status=0):
    if shown is None:
        await _output_of(["bash", "-eo", "pipefail", "-c", text], status)
        return
    printed = await _output_of(["bash", "-c", text], status=None)
    assert is_as_shown(printed, shown), f"The page shows:\n{shown}\nIt printed:\n{printed}"


async def _output_of(command, status):
    done = await anyio.run_process(command, check=False, input=b"")
    printed, complaints = done.stdout.decode(), done.stderr.decode()
    assert status in (None, done.returncode), f"Status {done.returncode}:\n{printed}{complaints}"
    sys.stderr.write(complaints)
    return printed


def is_as_shown(printed, shown):
    """But for times, ids and spacing. `...` stands for anything."""
    for pattern, mask in _VARYING.items():
        printed, shown = re.sub(pattern, mask, printed), re.sub(pattern, mask, shown)
    leeway = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, leeway)
