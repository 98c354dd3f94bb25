"""Answer a question from the text files in a folder, with quotes that are checked against them.

    python examples/research.py docs "What happens to a cycle in a value?"
    python examples/research.py docs "What happens to a cycle in a value?" --forge   # rejected

It runs offline. SQLite's FTS5 searches, and `closest_sentences` stands where a model would.
"""

import argparse
import re
import shlex
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import trio

import affidavit as af

DATASET = "documents"
PASSAGES, CLAIMS = 8, 3
CONTEXT_BYTES = 6_000
INDEX = "CREATE VIRTUAL TABLE t USING fts5(text, tokenize='porter unicode61 remove_diacritics 2')"
# To the end of a paragraph, or failing that a sentence, within 1,200 characters.
PIECE = re.compile(r"\S(?:.{0,1200}?(?=\s*\n\s*\n|\s*\Z)|.{0,1200}[.!?](?=\s)|.{0,1200})", re.S)
# A sentence, a list item or a table row.
SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|(?=\s*\n[-*|#])|\Z)", re.S)

Writer = Callable[[str, list[af.Passage]], list[af.Claim]]


def ranked(question: str, texts: list[str], most: int) -> list[tuple[int, float]]:
    """The places of the best texts, with their BM25 scores."""
    # Quoted, a word such as NOT or NEAR is only a word.
    query = " OR ".join(f'"{word}"' for word in re.findall(r"[\w\u0300-\u036f]+", question))
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(INDEX)
        db.executemany("INSERT INTO t (rowid, text) VALUES (?, ?)", enumerate(texts))
        best = "SELECT rowid, -rank FROM t WHERE t MATCH ? ORDER BY rank, rowid LIMIT ?"
        return db.execute(best, [query, most]).fetchall() if query else []


def pieces(folder: Path) -> Iterator[tuple[str, str, int]]:
    """Each paragraph under `folder`: its file, its text and the byte at which it starts."""
    for path in sorted(folder.rglob("*")):
        location = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in location.parts):
            continue
        try:
            # Offsets count the file's own bytes, so its line endings and BOM must stay.
            text = path.read_bytes().decode()
        except UnicodeDecodeError:
            print(f"Skipped {str(location)!r}: it is not UTF-8 text.", file=sys.stderr)
            continue
        place = start = 0
        for found in PIECE.finditer(text, int(text.startswith("\ufeff"))):
            start += len(text[place : found.start()].encode())
            place = found.start()
            yield location.as_posix(), found[0], start


def closest_sentences(question: str, passages: list[af.Passage]) -> list[af.Claim]:
    cited = [one.cite(sentence) for one in passages for sentence in SENTENCE.findall(one.text)]
    best = ranked(question, [citation.quote for citation in cited], CLAIMS)
    return [af.Claim(" ".join(cited[n].quote.split()), [cited[n]]) for n, _ in best]


def forged_quote(question: str, passages: list[af.Passage]) -> list[af.Claim]:
    """What a careless model does: it cites a real passage for words that aren't there."""
    quote = f"{passages[0].text} And the opposite is true."
    return [af.Claim("The opposite is true.", [passages[0].cite(quote)])]


def research(folder: Path, writer: Writer = closest_sentences) -> af.Flow:
    digest = af.dataset_hash(folder)
    documents = af.Dataset(DATASET, version=digest[:12], hash=digest, location=folder.resolve())
    flow = af.Flow("research", datasets=[documents])

    @af.tool(effect="read")
    def search(question: str) -> list[af.Passage]:
        found = list(pieces(folder))
        best = [(found[n], score) for n, score in ranked(question, [f[1] for f in found], PASSAGES)]
        return [af.Passage.of(DATASET, at, text, score, start=n) for (at, text, n), score in best]

    @af.tool(effect="model")
    def write_claims(question: str, passages: list[af.Passage]) -> list[af.Claim]:
        return writer(question, passages)

    # The runtime checks each passage against its hash, and against the bytes of its file.
    @flow.step(kind="retrieval", tools=[search])
    async def passages(question: str, ctx: af.Context) -> list[af.Passage]:
        return await ctx.call(search, question)

    # It also checks that each quote is in the passage that it cites.
    @flow.step(kind="reasoning", tools=[write_claims])
    async def claims(question: str, passages: list[af.Passage], ctx: af.Context) -> list[af.Claim]:
        context = await ctx.compile(max_bytes=CONTEXT_BYTES)  # A model would get context.text.
        return await ctx.call(write_claims, context["question"], context["passages"])

    @flow.step
    async def answer(claims: list[af.Claim], passages: list[af.Passage]) -> list[str]:
        files = {passage.hash: passage.location for passage in reversed(passages)}
        return [f"{claim.statement} [{files[claim.citations[0].passage]}]" for claim in claims]

    return flow


def printable(text: str) -> str:
    """A document's control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


async def ask(flow: af.Flow, question: str, store: str) -> int:
    async with af.open_runtime(store) as runtime:
        run = await runtime.run(flow, {"question": question})
    if run.status == "accepted":
        print(*map(printable, run.outputs["answer"]), sep="\n")
        where = "URL" if "://" in store else shlex.quote(store)  # A URL may hold a password.
        print(f"\naccepted. For its sources: affidavit why '{run.id}~answer' --store {where}")
        return 0
    if run.outputs.get("passages") == []:
        print(f"{run.status}: no document has any word of the question.")
    else:
        print(f"{run.status} (owner: {run.failure.owner}): {printable(run.failure.message)}")
    return 3 if run.status == "non_certifiable" else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    parser.add_argument("--store", default=".affidavit")
    parser.add_argument("--forge", action="store_true", help="forge a quote, to see it rejected")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{str(options.folder)!r} is not a folder")
    is_folder = "://" not in options.store
    if is_folder and Path(options.store).resolve().is_relative_to(options.folder.resolve()):
        parser.error("the store would change the folder that it is in; give a --store outside it")
    try:
        flow = research(options.folder, forged_quote if options.forge else closest_sentences)
        return trio.run(ask, flow, options.question, options.store)
    except af.Refusal as refusal:
        parser.exit(2, f"{refusal}\n")


if __name__ == "__main__":
    sys.exit(main())
