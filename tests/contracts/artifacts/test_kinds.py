import hashlib

import pytest
from attrs import evolve

from affidavit import StepKind
from affidavit.contracts.plans.step_kinds import (
    CONTRACT_TYPES,
    RULES,
    AgentResult,
    Citation,
    Claim,
    Passage,
    judge,
    passages_in,
    source_objections,
)
from affidavit.contracts.values.codec import decode, decode_plain, encode

SOURCE = "Préface.\r\nThe café opens at nine.\r\n".encode()
PASSAGE = Passage.of("docs", "a/café.txt", "The café opens at nine.", 0.5, start=11)
CLAIM = Claim("It opens at nine.", [PASSAGE.cite("opens at nine")])
DONE = AgentResult("done", [{"turn": 1}], "answered")
SOUND = {StepKind.RETRIEVAL: [PASSAGE], StepKind.REASONING: [CLAIM], StepKind.AGENT: DONE}


def judged(kind, output, passages=(PASSAGE,)):
    objections = judge(kind, output, passages=passages, datasets={"docs"}, calls=1)
    assert all(objection.rule in RULES[kind] for objection in objections)
    return [(objection.result, objection.owner) for objection in objections]


def test_a_passage_is_hashed_and_measured_in_utf8_bytes():
    assert PASSAGE.hash == hashlib.sha256(SOURCE[PASSAGE.start : PASSAGE.end]).hexdigest()


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_output_is_stored_unannotated_and_passes_with_or_without_its_classes(kind):
    tree = encode(SOUND[kind], CONTRACT_TYPES[kind])
    assert decode(tree, CONTRACT_TYPES[kind]) == SOUND[kind]
    assert judged(kind, SOUND[kind]) == judged(kind, decode_plain(tree)) == []


def test_a_plain_step_may_return_anything():
    assert judged(StepKind.STEP, None) == []


@pytest.mark.parametrize(
    ("output", "result"),
    [
        (None, "error"),
        ([], "error"),
        ("docs/a.txt says that it opens at nine", "error"),
        ([{"dataset": "docs", "location": "a", "text": "b", "score": 1}], "error"),
        ([evolve(PASSAGE, hash="")], "error"),
        ([evolve(PASSAGE, text=b"bytes")], "error"),
        ([evolve(PASSAGE, score=float("nan"))], "error"),
        ([evolve(PASSAGE, score=None)], "error"),
        ([evolve(PASSAGE, location="../other.txt")], "error"),
        ([evolve(PASSAGE, location="/other.txt")], "error"),
        ([evolve(PASSAGE, start=-1)], "error"),
        ([evolve(PASSAGE, start=None)], "error"),
        ([PASSAGE, evolve(PASSAGE, text="It opens at ten.")], "failed"),
        ([evolve(PASSAGE, dataset="web")], "failed"),
    ],
)
def test_bad_retrieval_evidence_is_the_fault_of_the_index(output, result):
    assert judged(StepKind.RETRIEVAL, output) == [(result, "index")]


@pytest.mark.parametrize(
    ("output", "result"),
    [
        ([], "error"),
        (f"It opens at nine [{PASSAGE.hash}]", "error"),
        ([Claim("It opens at nine.")], "error"),
        ([evolve(CLAIM, statement=" ")], "error"),
        ([evolve(CLAIM, citations=[PASSAGE.hash])], "error"),
        ([evolve(CLAIM, citations=[Citation("0" * 64, "opens at nine")])], "failed"),
        ([evolve(CLAIM, citations=[PASSAGE.cite("")])], "failed"),
        ([evolve(CLAIM, citations=[PASSAGE.cite(" ")])], "failed"),
        ([evolve(CLAIM, citations=[PASSAGE.cite("The cafe\u0301")])], "failed"),
        ([evolve(CLAIM, citations=[*CLAIM.citations, PASSAGE.cite("at ten")])], "failed"),
    ],
)
def test_an_unsupported_claim_is_the_fault_of_reason(output, result):
    assert judged(StepKind.REASONING, output) == [(result, "reason")]


def test_a_quote_must_be_in_the_very_passage_that_it_cites():
    other = Passage.of("docs", "b.txt", "It shuts at five.")
    claim = Claim("It shuts at five.", [PASSAGE.cite("shuts at five")])
    assert judged(StepKind.REASONING, claim, [PASSAGE, other]) == [("failed", "reason")]


def test_a_passage_that_borrows_a_hash_supports_nothing():
    forged = evolve(PASSAGE, text="It opens at ten.")
    claim = Claim("It opens at ten.", [forged.cite("at ten")])
    assert judged(StepKind.REASONING, claim, [PASSAGE, forged]) == [("failed", "reason")]


@pytest.mark.parametrize(
    ("output", "result"),
    [
        ("done", "error"),
        (evolve(DONE, trace=[]), "error"),
        (evolve(DONE, trace="I did it"), "error"),
        (evolve(DONE, stop_reason=""), "error"),
        (evolve(DONE, completed="false"), "error"),
        (evolve(DONE, completed=False), "failed"),
    ],
)
def test_an_unaccounted_or_failed_loop_is_the_fault_of_the_agent(output, result):
    assert judged(StepKind.AGENT, output) == [(result, "agent")]


def test_objections_quote_nothing_from_the_output():
    passage = Passage("hunter2", "hunter2", "hunter2", "hunter2", 1)
    outputs = {
        StepKind.RETRIEVAL: [passage, "hunter2"],
        StepKind.REASONING: Claim("hunter2", [passage.cite("hunter2")]),
        StepKind.AGENT: AgentResult("hunter2", [], "hunter2", completed=False),
    }
    for kind, output in outputs.items():
        objections = judge(kind, output, passages=[], datasets=[], calls=0)
        assert objections and "hunter2" not in repr(objections)


def test_only_well_formed_passages_are_handed_on():
    assert passages_in([PASSAGE, "text", evolve(PASSAGE, location="../a")]) == [PASSAGE]


@pytest.mark.parametrize(
    ("passage", "source", "owners"),
    [
        (PASSAGE, SOURCE, []),
        (PASSAGE, None, []),
        (evolve(PASSAGE, start=None, end=None), b"moved " + SOURCE, []),
        (PASSAGE, b"moved " + SOURCE, ["ingest"]),
        (PASSAGE, b"", ["ingest"]),
        (evolve(PASSAGE, end=999), SOURCE.rstrip(), ["ingest"]),
        (Passage.of("docs", "a", "Préface.\nThe café"), SOURCE, ["ingest"]),
    ],
)
def test_text_that_is_not_at_its_place_is_the_fault_of_ingest(passage, source, owners):
    objections = source_objections([passage], lambda _: source)
    assert [(one.result, one.owner) for one in objections] == [("failed", o) for o in owners]
