"""Whatever arrives on the store's socket, the holder goes on and a client refuses clearly."""

import json
import socket
import struct
import threading
from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import affidavit as af
from affidavit.actors.mail import store_messages as sm
from affidavit.actors.store.fleet import letters
from affidavit.actors.store.sharing import wire
from affidavit.actors.store.sharing.commit_frames import CommitFrame, decode_commit
from affidavit.contracts.payloads import Payload
from affidavit.contracts.record.chain import Entry
from affidavit.contracts.record.requests import Cancellation, Response, Signal
from affidavit.contracts.refusals import CODES
from affidavit.contracts.summaries.listings import RequestSelection, Selection
from affidavit.contracts.summaries.spending import SpendingSelection
from affidavit.contracts.values.codec import encode
from affidavit.storage.local import sharing
from affidavit.storage.protocols import ForwardedRequest

flow = af.Flow("one")
flow.step(lambda: "done", id="only")

HELLO = (wire.PROTOCOL, 1 << 20)
GREETING = (wire.PROTOCOL, (None, False, 1 << 20))
CHOICE = Selection(statuses=("accepted",), flow="one", modes=("live",), since_us=1, until_us=2**52)
SPENDING = SpendingSelection(by="run", runs=CHOICE, since_us=1, within=("tool", "t"), limit=5)
# Those that write are left out: a well-formed one would rightly change the store.
REQUESTS = [
    sm.Fetch("default", frozenset({"sha256:" + "0" * 64}), None),
    sm.Load(("default", "other"), None),
    sm.Read("default", ("r1",), None),
    sm.ListRuns(tenant="default", reply=None, selection=CHOICE, before="r1", limit=5),
    sm.Query("replay_ids", ("default", "r1"), None),
    sm.CountRuns("default", None, CHOICE),
    sm.Query("spending", ("default", SPENDING), None),
    sm.Query("open_requests", ("default", RequestSelection(now_us=1, session="s"), 5, 1), None),
    sm.Query("citing_runs", ("default", ("r1~only",)), None),
    sm.Watch("default", "r1", 1, None),
    sm.Query("audit", ("default", "a:1:b"), None),
    sm.Query("next_seal", ("default", 0), None),
    sm.Query("latest_appends", ("default", "s", 5, 1), None),
    sm.Query("appends_at", ("default", "s", ((0, 2),)), None),
    sm.Query("awaiting_signals", (("default",), "s", 1), None),
    sm.Query("unblocked_runs", (("default",), 1), None),
    sm.ShareRoom(("default",), ("one",), 1, None),
    sm.Attach((("default", "other"),)),
    sm.Forward(ForwardedRequest("default", "r1", Cancellation("ops")), None),
    sm.Handled(1, ("run.busy", "busy")),
    sm.Query("confirm_restore", ("default", "ops"), None),
]

ENTRY = Entry("default", "other", 1, 0, "run.resumed", "{}", "0" * 64)
COMMIT = CommitFrame(1, sm.Durability.SYNCED, False, [ENTRY], [("default", Payload.of(b"1"))])

oddities = st.sampled_from(
    [
        *(-1, 0, 2**31, 2**53 - 1, "", "'", "\0", "%", "\n", "x" * 5000, {"$str": [56448]}),
        *({"$int": hex(2**63)}, {"$int": hex(-(2**200))}, {"$float": "nan"}, {"$tuple": []}),
    ]
)
leaves = oddities | st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=8)
trees = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3), max_leaves=4)


def places(tree, path=()):
    yield path
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from places(tree[key], (*path, key))


def replaced(tree, path, part):
    if not path:
        return part
    copy = tree.copy()
    copy[path[0]] = replaced(tree[path[0]], path[1:], part)
    return copy


def framed(tree):
    data = json.dumps(tree).encode()
    return struct.pack(">I", len(data)) + data


def stored(value):
    return encode(value, wire.CARRIED)


def request(message, number=1):
    return stored((number, type(message).__name__, wire.fields_of(message)))


@st.composite
def spoiled(draw, valid):
    """A frame of one of these trees, with a part replaced or its bytes cut."""
    tree = draw(st.sampled_from(valid))
    data = framed(replaced(tree, draw(st.sampled_from(list(places(tree))[::-1])), draw(trees)))
    if draw(st.integers(0, 9)) < 9:
        return data
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=8)) + data[at + draw(st.integers(0, 8)) :]


def heard(connection):
    """Each frame, until the other side closes."""
    with connection.makefile("rb") as stream, suppress(ConnectionResetError):
        while header := stream.read(4):
            yield json.loads(stream.read(struct.unpack(">I", header)[0]))


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held")
    with af.open_sync_runtime(folder) as runtime:
        runtime.run(flow, run_id="r1")
        yield runtime, folder


def talk(folder, *frames):
    """The holder's answers, up to its last word or its answer to a closing question."""
    with sharing.connect(folder) as connection:
        connection.settimeout(60)
        connection.sendall(
            b"".join(frames) + framed(request(sm.Query("tenants", (), None), number=77))
        )
        # A length that promises more than was sent is answered only once the sender is done.
        whole = all(len(f) >= 4 and len(f) - 4 == struct.unpack(">I", f[:4])[0] for f in frames)
        if not whole:
            connection.shutdown(socket.SHUT_WR)
        answers = []
        for answer in heard(connection):
            answers.append(answer["$tuple"])
            if answers[-1][0] == 77:
                break
        return answers[1:]


def listing(**fields):
    return framed(request(sm.ListRuns(tenant="default", reply=None, selection=CHOICE, **fields)))


@given(
    hello=st.just(framed(stored(HELLO))),
    data=spoiled([*map(request, REQUESTS)]),
)
@example(hello=framed(stored(HELLO)), data=listing(limit=-1))
@example(hello=framed(stored(HELLO)), data=listing(limit=2**200))
@example(hello=framed(stored(HELLO)), data=listing(before="\udc80"))
@example(hello=framed(stored((wire.PROTOCOL, 0))), data=listing())
@example(hello=b"GET / HTTP/1.1\r\n\r\n", data=b"")
def test_a_holder_answers_or_refuses_any_request_and_goes_on(holder, hello, data):
    runtime, folder = holder
    for _, code, _ in talk(folder, hello, data):
        assert code is None or code in CODES
    assert runtime.get("r1").outputs == {"only": "done"}


def test_the_unspoiled_requests_are_all_taken(holder):
    answers = talk(holder[1], framed(stored(HELLO)), *(framed(request(m)) for m in REQUESTS))
    assert answers[-1] == [77, None, {"$tuple": ["default"]}]


@pytest.mark.parametrize(
    "message",
    [
        sm.Query("close", (), None),
        sm.Query("write", ((), ()), None),
        sm.Query("tenants", ("default",), None),
        sm.Query("replay_ids", ("default", 1), None),
        sm.Commit((), ()),
        sm.ClaimNew(("default", "r1")),
        sm.Release(("default", "r1")),
    ],
    ids=repr,
)
def test_a_holder_takes_only_the_listed_requests_with_the_arguments_they_declare(holder, message):
    ((number, code, _),) = talk(holder[1], framed(stored(HELLO)), framed(request(message)))
    assert (number, code) == (wire.NO_REQUEST, "store.protocol")


@pytest.mark.parametrize(
    "data",
    [
        COMMIT.encode()[:5],
        COMMIT.encode()[:-1],
        COMMIT.encode() + b"x",
        COMMIT.encode().replace(b"other", b"ot\ner"),
        COMMIT.encode().replace(b"other", b"ot\xffer"),
        COMMIT.encode().replace(b"\ndefault", b"x\nefault"),
        COMMIT._replace(number=wire.NO_REQUEST).encode(),
        COMMIT._replace(number=2**53).encode(),
        COMMIT._replace(durability=3).encode(),
        COMMIT._replace(entries=[ENTRY._replace(seq="one")]).encode(),
        COMMIT._replace(entries=[ENTRY._replace(at_us=2**63)]).encode(),
    ],
    ids=len,
)
def test_a_holder_stores_nothing_of_a_malformed_commit(holder, data):
    runtime, folder = holder
    before = runtime.audit()
    ((number, code, _),) = talk(folder, framed(stored(HELLO)), struct.pack(">I", len(data)) + data)
    assert (number, code) == (wire.NO_REQUEST, "store.protocol")
    assert runtime.audit() == before


one_line = st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=8)
int64 = st.integers(1 - 2**63, 2**63 - 1)
commit_frames = st.builds(
    CommitFrame,
    st.integers(0, 2**53),
    st.sampled_from(sm.Durability),
    st.booleans(),
    st.lists(st.builds(Entry, one_line, one_line, int64, int64, *[one_line] * 3), max_size=2),
    st.lists(st.tuples(one_line, st.builds(Payload.of, st.binary())), max_size=2),
)


@given(commit_frames, st.integers(1, 200), st.integers(0, 8), st.binary(max_size=8))
def test_a_commit_arrives_exactly_and_a_spoiled_one_can_be_stored_or_is_refused(sent, at, cut, new):
    data = sent.encode()
    assert decode_commit(data) == sent
    if (spoilt := decode_commit(data[:at] + new + data[at + cut :])) is not None:
        assert decode_commit(spoilt.encode()) == spoilt


def test_a_peer_is_told_why_before_the_holder_hangs_up(holder):
    ((number, code, _),) = talk(holder[1], framed(stored(HELLO)), listing(limit="5"))
    assert (number, code) == (wire.NO_REQUEST, "store.protocol")
    ((_, code, text),) = talk(holder[1], framed(stored(HELLO)), struct.pack(">I", 2**20 + 1) + b"x")
    assert code == "message.limit"
    assert "1,048,577 bytes" in text


@given(
    frames=st.tuples(spoiled([stored(GREETING)]), st.just(b""))
    | st.tuples(
        st.just(framed(stored(GREETING))),
        spoiled([stored((n, None, ("r1",))) for n in (4, 5)] + [stored((5, "store.io", "no"))]),
    )
)
@example(frames=(framed(stored(GREETING)), framed(stored((5, None, ("dropped since",))))))
def test_a_client_gives_a_refusal_or_the_truth_whatever_a_holder_says(tmp_path_factory, frames):
    folder = tmp_path_factory.mktemp("faked")
    listener = sharing.listen(folder)
    listener.setblocking(True)

    def hold_once():
        with listener:
            connection, _ = listener.accept()
        sharing.remove_socket(folder)
        with connection, suppress(OSError):
            connection.sendall(frames[0])
            if frames[1]:
                for number, name, *_ in (frame["$tuple"] for frame in heard(connection)):
                    if name == "Query" or (name, number) == ("Listen", 3):  # Opening awaits both.
                        connection.sendall(framed(stored((number, None, ()))))
                    elif name == "ListRuns":
                        break
                connection.sendall(frames[1])

    thread = threading.Thread(target=hold_once)
    thread.start()
    with suppress(af.Refusal), af.open_sync_runtime(folder) as client:
        assert list(client.runs()) == []
    thread.join()


VALUE = Payload.of(b"1")
ORDERS = (
    Signal("sig-1", "paid", VALUE.ref),
    Response(kinds=(), request="req-1", by="ops", granted=True, budget=af.Budget(usd="1.50")),
)
LETTERS = [
    *(ForwardedRequest("default", "r1", order, (VALUE,), 7) for order in ORDERS),
    (7, ("run.busy", "busy")),
]


def test_a_letter_to_another_host_arrives_exactly_and_a_spoiled_one_fits_or_is_refused():
    for letter in LETTERS:
        assert wire.decoded(letters._text(letter).encode(), letters._CONTENT) == letter

    @given(spoiled([*map(stored, LETTERS)]))
    def check(frame):
        try:
            read = wire.decoded(frame[4:], letters._CONTENT)
        except af.Refusal as refusal:
            assert refusal.code == "store.protocol"
        else:
            assert wire.decoded(letters._text(read).encode(), letters._CONTENT) == read

    check()
