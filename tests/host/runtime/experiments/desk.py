"""An agent that does whatever its model says, and a model that reads from a list."""

import affidavit as af

BUDGET = af.Budget(usd="100")
PRICE = af.Cost(tokens=10, usd="0.01")


class Desk:
    """Each of `plan`'s moves is a tool's name with its arguments. It may be a function of nothing.

    `sent` has each tool that was really executed.
    """

    def __init__(self, *plan, prompt="old", check=None, guard=None, step=None, pay=None, **options):
        self.sent, self.balance = [], 100
        self.flow = flow = af.Flow("desk", **options)

        @af.tool(effect="model", reserve=af.Cost(tokens=20, usd="0.02"), cost=lambda _: PRICE)
        async def model(prompt: str, heard: list):
            self.sent.append("model")
            move = plan[len(heard)] if len(heard) < len(plan) else None
            return move() if callable(move) else move

        @af.tool(effect="read")
        async def look(account: str) -> int:
            self.sent.append("look")
            if account == "nobody":
                raise af.ToolError("no such account")
            return self.balance

        @af.tool(effect="write", name="pay", **pay or {})
        async def send_money(amount: int, note: str = "") -> str:
            self.sent.append("pay")
            self.balance -= amount
            return f"paid {amount}"

        @af.tool(effect="write")
        async def mail(text: str) -> None:
            self.sent.append("mail")

        self.tools = [model, look, send_money, mail]

        @flow.step(tools=self.tools, **step or {})
        async def agent(ctx: af.Context):
            heard = []
            while move := await model(prompt, heard):
                name, arguments = move
                try:
                    act = getattr(ctx, name[4:]) if name.startswith("ctx.") else None
                    heard.append(await (act(**arguments) if act else ctx.call(name, **arguments)))
                except (af.ToolError, af.Denied, TimeoutError) as error:
                    heard.append(f"{type(error).__name__}: {error}")
            return heard

        if check is not None:
            flow.check(check)
        if guard is not None:
            flow.guard(tools=["pay"])(guard)

    async def run(self, runtime, **options):
        return await runtime.run(self.flow, **options)

    async def tried(self, runtime, **options):
        """The one run of an experiment, in which nothing but the model was executed."""
        self.sent.clear()
        report = await runtime.experiment(self.flow, **{"budget": BUDGET, **options})
        assert set(self.sent) <= {"model", *options.get("fresh", ())}
        [run] = report.runs
        return run


def look(account="a"):
    return ["look", {"account": account}]


def pay(amount, **more):
    return ["pay", {"amount": amount, **more}]


def mail(text):
    return ["mail", {"text": text}]


def ask(question, **more):
    return ["ctx.ask", {"question": question, **more}]


def in_turn(*moves):
    """A move that is another in each sample."""
    remaining = iter(moves)
    return lambda: next(remaining)


async def heard(runtime, run):
    return (await runtime.get(run.samples[0].id)).outputs["agent"]


def changes(run):
    return [(change.kind, change.how, change.name) for change in run.changes]
