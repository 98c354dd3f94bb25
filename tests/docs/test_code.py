import ast
import shlex
import subprocess
import tomllib

import click
import pytest

from affidavit.cli.main import cli
from tests.docs.exceptions import LEFT_OUT
from tests.docs.pages import PATHS, blocks_of
from tests.docs.running import SETTINGS, Reader
from tests.paths import ROOT

pytestmark = pytest.mark.anyio

BLOCKS = [block for path in PATHS for block in blocks_of(path)]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("path", sorted({b.path for b in BLOCKS}), ids=lambda path: path.name)
async def test_the_code_on_a_page_runs(path, request):
    await Reader(path, request).follow(leaving_out=LEFT_OUT)


def check_command(words):
    match words:
        case ["affidavit", name, *arguments]:
            context = click.Context(cli)
            command = cli.resolve_command(context, [name])[1]
            command.make_context(name, arguments, context)
        case ["pip", "install", package] if package.startswith("./affidavit["):
            assert set(package.removeprefix("./affidavit[").rstrip("]").split(",")) <= set(EXTRAS)
        case ["python" | "python3" | "pytest", path, *_] if not path.startswith("-"):
            assert (ROOT / path).exists()


@pytest.mark.parametrize("block", [b for b in BLOCKS if b.key in LEFT_OUT], ids=str)
def test_a_block_that_is_not_run_is_well_formed_and_names_what_exists(block):
    if block.language == "python":
        ast.parse(block.text)
        return
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for line in block.text.replace("\\\n", "").replace("&&", "\n").splitlines():
        check_command(shlex.split(line, comments=True))


def test_each_exception_and_each_setting_is_for_something_that_is_there():
    names = [path.name for path in PATHS]
    assert len(names) == len(set(names))
    assert sorted(block.key for block in BLOCKS if block.key in LEFT_OUT) == sorted(LEFT_OUT)
    assert {path.stem for path in SETTINGS.glob("*.py")} <= {block.path.stem for block in BLOCKS}


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        ([("python", "await runtime.no_such_method()")], "no_such_method"),
        ([("python", "print(1 + 1)  # 3")], "2"),
        ([("python", "def test_it():\n    assert False, 'wrong'")], "wrong"),
        ([("sh", "false\ntrue")], "Status 1"),
        ([("sh", "echo paid 2"), ("text", "paid 1")], "It printed"),
        ([("toml", "nmae = 'refund'")], "nmae"),
        ([("bash", "true")], "Nothing runs"),
        ([("", "true")], "Nothing runs"),
    ],
)
async def test_a_wrong_block_fails(blocks, complaint, tmp_path, request):
    page = tmp_path / "wrong.md"
    page.write_text("\n".join(f"```{language}\n{text}\n```\n" for language, text in blocks))
    with pytest.raises(Exception, match=complaint):
        await Reader(page, request).follow(leaving_out=())


@pytest.mark.parametrize("line", ["affidavit ui --as ops", "affidavit serve"])
def test_a_wrong_command_fails_without_being_run(line):
    with pytest.raises(click.UsageError):
        check_command(line.split())
