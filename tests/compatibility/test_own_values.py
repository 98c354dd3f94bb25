"""Our own classes as values of a step: format 1's are rebuilt, and equal ones are stored alike."""

import attrs

import affidavit as af
from affidavit.contracts.values.codec import decode, encode
from affidavit.contracts.values.stored.instances import layout_of

RELEASED_FIELDS = {
    af.Call: "tool effect arguments result status error",
    af.Cost: "tokens usd estimated",
    af.Failure: "code owner message step traceback",
    af.Finding: "passed reason escalate rule targets result blocking deterministic engine "
    "owner classification cost",
    af.Run: "id flow tenant mode status reason outputs findings coverage warnings failure "
    "spent entropy budget waiting_on fingerprint parent started_at ended_at",
    af.Answer: "request kind by granted at",
    af.CallTrace: "id path tool effect status arguments result error cost estimated tries by "
    "reused started_at seconds",
    af.Difference: "kind message step tool name path recorded replayed tolerated",
    af.Observation: "steps inputs gaps place",
    af.Origin: "dataset location hash artifact_id cited",
    af.Period: "start runs tokens usd",
    af.Request: "id kind step tool arguments",
    af.RunDiff: "a b first following independent drift",
    af.Trace: "run inputs steps answers origin",
}


def test_every_field_since_the_release_is_marked_and_has_a_default():
    for cls, released in RELEASED_FIELDS.items():
        new = [field for field in attrs.fields(cls) if field.name not in released.split()]
        assert tuple(field.name for field in new) == layout_of(cls).added
        assert all(field.default is not attrs.NOTHING for field in new)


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
