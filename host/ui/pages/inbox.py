"""The requests that wait for a person."""

from affidavit.ui.visit import Visit


async def inbox(visit: Visit) -> str:
    runs = await visit.runtime.runs(status=("waiting", "running", "interrupted"), limit=25)
    return await visit.render(
        "inbox",
        runs=[run for run in runs if any(r.kind.needs_a_person for r in run.waiting_on)],
        answered=[run for run in runs if run.status == "waiting" and not run.waiting_on],
        older=None,
        by=visit.operator.name,
    )
