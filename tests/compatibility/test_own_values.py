"""Our own classes as values of a step: format 1's are rebuilt, and equal ones are stored alike."""

import affidavit as af
from affidavit.contracts.values.codec import decode, encode

RELEASED_FIELDS = {
    af.Call: "tool effect arguments result status error",
    af.Cost: "tokens usd estimated",
    af.Failure: "code owner message step traceback",
    af.Finding: "passed reason escalate rule targets result blocking deterministic engine "
    "owner classification cost",
    af.Run: "id flow tenant mode status reason outputs findings coverage warnings failure "
    "spent entropy budget waiting_on fingerprint parent started_at ended_at",
}


def test_each_is_stored_with_its_released_fields_until_it_uses_a_new_one(store):
    with af.open_sync_runtime(store) as runtime:
        flow = af.Flow("fails")
        flow.step(lambda: 1 / 0, id="only")
        run = runtime.run(flow)
    call = af.Call(tool="pay", effect=af.Effect.WRITE, arguments={"cents": 1})
    for value in call, af.Cost(usd="1"), run.failure, af.Finding(False, "no"), run:
        tree = encode(value, cls := type(value))
        assert set(tree["$object"]["fields"]) == set(RELEASED_FIELDS[cls].split())
        assert decode(tree, cls) == value
    for value in af.Finding(False, calls="c1"), af.Cost(model="m", cached_tokens=0):
        assert decode(encode(value, type(value)), type(value)) == value
