import sys
import traceback
from pathlib import Path

import pytest

import affidavit as af
from affidavit.storage.addresses import place_of

SECRET = "hunter7"
URL = f"postgresql://app:{SECRET}@127.0.0.1:1/shop"
SHOWN = "postgresql://app@127.0.0.1:1/shop"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "pasted",
    [
        URL,
        URL.replace("postgresql", "postgres"),
        URL.replace("postgresql", "PostgreSQL"),
        URL.replace("postgresql", "postgresql+psycopg"),
        f"jdbc:{URL}",
        f" {URL}\r\n",
        f'"{URL}"',
        f" '{URL}' ",
        f"{URL}?schema=affidavit",
    ],
)
def test_a_url_is_taken_as_people_paste_it(pasted):
    address = place_of(pasted)
    assert (address.url, address.schema, str(address)) == (URL, "affidavit", SHOWN)


def test_an_address_shows_how_to_reach_and_trust_its_server_and_no_secret():
    query = f"password={SECRET}&sslmode=verify-full&schema=runs&sslpassword={SECRET}&host=/run/pg"
    address = place_of(f"postgresql:///shop?{query}")
    assert str(address) == "postgresql:///shop?sslmode=verify-full&host=/run/pg&schema=runs"
    assert address.url == f"postgresql:///shop?{query.replace('&schema=runs', '')}"
    assert SECRET not in repr(address)


@pytest.mark.parametrize(
    "mistyped",
    [
        Path(URL),
        Path(URL).resolve(),
        URL.replace("://", "//"),
        URL.replace("://", ":"),
        URL.replace("://", ";//"),
        URL.replace("://", ":///"),
        URL.replace("postgresql", "postgress"),
        URL.replace("postgresql", "mysql"),
        URL.removeprefix("postgresql://"),
        URL.replace("app:", "app;"),
        URL.replace("app:", "app%3A"),
        URL.replace("@", "%40"),
        URL.replace("@", ":"),
        URL.replace(SECRET, f"a@{SECRET}"),
        URL.replace(SECRET, f"1/{SECRET}"),
        URL.replace(SECRET, f"{SECRET}%zz"),
        URL.replace(SECRET, f"{SECRET}%ff"),
        URL.replace(SECRET, f"{SECRET}%00"),
        URL.replace("127.0.0.1", "[::1"),
        f'"{URL}',
        f"DATABASE_URL={URL}",
        f"psql '{URL}'",
        f"host=127.0.0.1 port=1 user=app password={SECRET}",
        f"{SHOWN}&password={SECRET}",
        f"{SHOWN} password={SECRET}",
        f"{SHOWN}?pasword={SECRET}",
        f"{SHOWN}?password:{SECRET}",
        f"{SHOWN}?password=a&{SECRET}=b",
        f"{SHOWN}?sslmode=require?password={SECRET}",
        f"{SHOWN}?schema=runs?password={SECRET}",
        f"postgresql://127.0.0.1:1?password=a@{SECRET}",
        f"postgresql://127.0.0.1?password={SECRET}@a",
    ],
    ids=lambda mistyped: str(mistyped).rpartition("/postgresql")[2],
)
def test_a_mistyped_url_is_refused_without_its_password_and_makes_no_folder(mistyped, tmp_path):
    with pytest.raises(af.Refusal) as refused, af.open_sync_runtime(mistyped):
        pass
    assert refused.value.code == "store.invalid"
    error = refused.value
    while error:
        assert SECRET not in "".join(traceback.format_exception(error)) + repr(error)
        error = error.__cause__ or error.__context__
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", [URL, f"{URL}?schema=Bad", f"{URL}?bad=1", URL.replace("//", "")])
def test_a_traceback_with_locals_shows_no_password_from_the_environment(url, monkeypatch):
    monkeypatch.setenv("AFFIDAVIT_STORE", url)
    with pytest.raises(af.Refusal) as refused, af.open_sync_runtime():
        pass
    below_this = refused.tb.tb_next
    shown = traceback.TracebackException(af.Refusal, refused.value, below_this, capture_locals=True)
    assert [line.split(" = ")[0] for line in shown.format() if SECRET in line] == []


@pytest.mark.parametrize("name", ["postgres/store", "postgresql", "ana@shop/12:30", "host=a/runs"])
def test_a_folder_is_not_taken_for_a_url(name):
    assert place_of(name) == Path(name).absolute()


def test_a_folder_that_looks_like_a_url_is_used_once_it_is_there():
    Path("eu:ana@shop").mkdir()
    assert place_of("eu:ana@shop") == Path("eu:ana@shop").absolute()


def test_without_the_extra_a_url_is_refused_with_its_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(af.Refusal, match=r"affidavit\[postgres\]") as refused:
        af.store_exists(URL)
    assert refused.value.code == "extra.missing"
    with pytest.raises(af.Refusal, match=r"affidavit\[postgres\]"), af.open_sync_runtime(URL):
        pass


@pytest.mark.parametrize("method", ["backup", "export", "archive"])
def test_a_url_is_never_taken_for_a_path_to_write(method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with af.open_sync_runtime("store") as runtime:
        flow = af.Flow("any")
        flow.step(lambda: 1, id="one")
        run_id = [runtime.run(flow).id] * (method == "export")
        with pytest.raises(af.Refusal) as refused:
            getattr(runtime, method)(*run_id, "postgresql://app:hunter2@127.0.0.1/shop")
    assert (refused.value.code, "hunter2" in str(refused.value)) == ("option.invalid", False)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
