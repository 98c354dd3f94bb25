"""A policy from a file of its own, or from a manifest."""

from attrs import fields_dict

from affidavit.contracts.limits import Limits
from affidavit.contracts.plans.manifest import Policy
from affidavit.contracts.refusals import Refusal
from affidavit.declaring.accents import composed
from affidavit.declaring.documents import read_table
from affidavit.declaring.manifests.places import Place


def read_policy(file: str, limits: Limits) -> Policy:
    """No module that a manifest names is imported."""
    data = composed(read_table(file, limits, "manifest.invalid", example='{"coverage": 0.8}'))
    place = Place(file, [])
    if not data:  # More likely a failed save than a wish for the most lenient policy.
        place.fault("it is empty. Give a policy's keys, such as coverage or required_checks.")
    for key in data:
        if "policy" in data and key in fields_dict(Policy):
            place.fault(f"{key!r} is beside the policy, where it would be ignored. Move it inside.")
    given = {"policy": data.get("policy", None if "steps" in data else data)}
    table = place.table(given, {"policy": Policy}, required=("policy",))
    if place.problems:
        raise Refusal.of(place.problems)
    policy: Policy = table["policy"]
    return policy
