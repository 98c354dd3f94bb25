"""An artifact, with its sources and its consumers."""

import affidavit as af
from affidavit.ui import quotes
from affidavit.ui.visit import Visit


async def artifact(visit: Visit) -> str:
    why = await visit.runtime.why(visit.query.get("id", ""))
    files: dict[tuple[str, str, str], af.Origin] = {}
    for origin in sorted(why.origins, key=lambda origin: not origin.cited):
        files.setdefault((origin.artifact_id, origin.dataset, origin.location), origin)
    return await visit.render(
        "artifact",
        why=why,
        files=files.values(),
        links=quotes.Links(why.origins) if why.origins else None,
        file_link=quotes.file_link,
        quote_link=quotes.quote_link,
    )
