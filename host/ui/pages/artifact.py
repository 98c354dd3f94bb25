"""An artifact, with its sources and its consumers."""

from affidavit.ui.visit import Visit


async def artifact(visit: Visit) -> str:
    return await visit.render("artifact", why=await visit.runtime.why(visit.query.get("id", "")))
