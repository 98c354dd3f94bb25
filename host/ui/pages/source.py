"""What a run retrieved from one file, at its place in the file's bytes, with a quote marked.

It shows the record and never opens the file, which may have changed, or hold what was redacted.
"""

from collections.abc import Iterator, Sequence

from attrs import frozen

import affidavit as af
from affidavit.contracts.artifacts.origins import origins_of
from affidavit.contracts.plans.step_kinds import exact_bytes, text_hash
from affidavit.ui.visit import Visit


@frozen
class Excerpt:
    passage: af.Origin
    parts: tuple[str, str, str]
    """Its text before the quote, the quote, and the rest."""
    is_asked_for: bool
    skipped_bytes: int
    """Between it and the passage before it, or the file's start."""

    @property
    def is_intact(self) -> bool:
        return text_hash(self.passage.text) == self.passage.hash

    @property
    def offsets(self) -> list[int]:
        """In the file: where it starts, where the quote starts and ends, and where it ends."""
        offsets = [self.passage.start or 0]
        for part in self.parts:
            offsets.append(offsets[-1] + len(exact_bytes(part)))
        return offsets


async def source(visit: Visit) -> str:
    artifact = await visit.runtime.artifact(visit.query.get("id", ""))
    dataset, location = (visit.query.get(name, "") for name in ("dataset", "location"))
    passages = {
        (each.start or 0, each.hash): each
        for each in origins_of([(artifact.id, artifact.payload)], ())
        if (each.dataset, each.location) == (dataset, location)
    }
    if not (passages or isinstance(artifact.payload, af.Withheld)):
        message = f"Artifact {artifact.id} has no passage of {location!r:.200} in {dataset!r:.80}."
        raise af.Refusal("artifact.unknown", message)
    excerpts = list(_excerpts([passages[key] for key in sorted(passages)], visit))
    return await visit.render(
        "source", artifact=artifact, dataset=dataset, location=location, excerpts=excerpts
    )


def _excerpts(passages: Sequence[af.Origin], visit: Visit) -> Iterator[Excerpt]:
    asked = next((each for each in passages if each.hash == visit.text("passage")), None)
    reach = 0
    for passage in passages:
        at, length = (visit.number(name) if passage is asked else 0 for name in ("at", "length"))
        text = passage.text
        parts = text[:at], text[at : at + length], text[at + length :]
        excerpt = Excerpt(passage, parts, passage is asked, max(0, (passage.start or 0) - reach))
        if passage.start is not None:
            reach = max(reach, excerpt.offsets[-1])
        yield excerpt
