"""The flow whose runs these tests export."""

import affidavit as af

NOTE = "Refunds are due within 30 days."


def refund_flow(folder, sent, *, fee=0):
    notes = af.Dataset("notes", version="1", hash=af.dataset_hash(folder), location=folder)
    flow = af.Flow("refund", budget=af.Budget(usd="0.50"), datasets=[notes])

    @af.tool(effect="read")
    async def search() -> list[af.Passage]:
        return [af.Passage.of("notes", "terms.txt", NOTE, start=0)]

    @af.tool(effect="write", approval=lambda cents: cents > 100, reserve=af.Cost(usd="0.02"))
    async def pay(cents: int) -> str:
        sent.append(cents)
        return f"receipt for {cents}"

    @flow.step(kind="retrieval", tools=[search])
    async def terms() -> list[af.Passage]:
        return await search()

    @flow.step(kind="reasoning")
    async def grounds(terms: list[af.Passage]) -> list[af.Claim]:
        return [af.Claim("It is due.", [terms[0].cite("due within 30 days")])]

    @flow.step
    async def amount(cents: int, grounds: list[af.Claim], ctx: af.Context) -> int:
        await ctx.artifact({"working": "é" * 20_000, "at": ctx.now().isoformat()})
        return cents + fee

    @flow.check
    def within_limit(amount: int) -> af.Finding:
        return af.Finding(amount <= 1000, f"{amount} against a limit of 1000")

    @flow.step(tools=[pay])
    async def payment(amount: int) -> str:
        return await pay(amount)

    return flow
