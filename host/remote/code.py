"""Loading the host's flow on a worker, and making sure that it is the same."""

from typing import Any

from attrs import frozen

from affidavit.actors.executors.remote.crossing import Crossing
from affidavit.actors.executors.remote.job import PROTOCOL
from affidavit.actors.executors.remote.orders import modules_from
from affidavit.contracts.plans.gates.admission import environment_problems
from affidavit.contracts.plans.identity import code_fingerprint
from affidavit.contracts.plans.program import Program
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.values.jsontext import Json
from affidavit.declaring.loading import load_flow
from affidavit.declaring.sources import source_digest

_ADVICE = "Give the workers the host's code, or resume the run without an executor."


@frozen
class Code:
    program: Program
    crossing: Crossing


_loaded: dict[str, Code] = {}


def code_for(order: Json) -> Code:
    """Refuses unless the plan is the host's, down to the source of each step, tool and check."""
    if order["protocol"] != PROTOCOL:
        raise _mismatch("it has another version of Affidavit")
    key = repr([order[name] for name in ("fingerprint", "targets", "is_script")])
    if key not in _loaded:
        _loaded[key] = _load(order)
    return _loaded[key]


def function_for(code: Code, wanted: Json) -> Any:
    function = code.crossing.named(wanted["name"])
    if function is None or source_digest(function) != wanted["source"]:
        raise _mismatch(f"its {wanted['name'][1]} is missing, or differs from another worker's")
    return function


def _load(order: Json) -> Code:
    name, faults = order["flow"], []
    for target in order["targets"]:
        try:
            program = load_flow(target).program()
        except Refusal as refusal:
            faults.append((refusal.code == "flow.not_found", refusal.message.rstrip(".")))
            continue
        manifest = program.plan.manifest
        if code_fingerprint(manifest) != order["fingerprint"]:
            faults.append((False, f"the code of flow {name!r} in {target} is not the host's"))
        elif problems := list(environment_problems(manifest, program.plan.environment)):
            faults.append((False, problems[0].message.rstrip(".")))
        else:
            return Code(
                program, Crossing(_module_of(program)) if order["is_script"] else Crossing()
            )
    why = min(faults)[1] if faults else f"flow {name!r} is in no file"
    raise _mismatch(f"{why}. A remote flow must be a variable at the top level of its module")


def _module_of(program: Program) -> str:
    return modules_from((program.origin or "").rpartition(":")[0])[-1]


def _mismatch(why: str) -> Refusal:
    return Refusal("worker.mismatch", f"A worker can't run this, because {why}. {_ADVICE}")
