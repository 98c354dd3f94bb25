"""A store with something in every table, for the tests that copy or damage one."""

import secrets
import threading

import anyio

import affidavit as af


class Shop:
    def __init__(self):
        self.refunded = []
        self.long_text = secrets.token_hex(40_000)
        self.flow = af.Flow("shop")

        @af.tool(effect="write", once_per=lambda order: order, reserve=af.Cost(usd="0.01"))
        async def refund(order: str) -> str:
            self.refunded.append(order)
            return f"refunded {order}"

        @self.flow.step(tools=[refund])
        async def reply(ctx: af.Context, order: str, wait: str = "", note: str = "") -> str:
            await ctx.session.append(order)
            try:
                outcome = await refund(order)
            except af.Denied:
                outcome = "denied"
            if wait == "ask":
                await ctx.ask("go on?")
            elif wait == "signal":
                return await ctx.receive("go")
            elif wait == "sleep" and self.sleeps:
                self.sleeping.set()
                await anyio.sleep_forever()
            return outcome

        self.sleeps, self.sleeping = True, threading.Event()

    def run(self, runtime, order, *, run_id=None, session="talk", **inputs):
        options = {"run_id": run_id or order, "session": session, "labels": {"customer": "42"}}
        return runtime.run(self.flow, {"order": order, **inputs}, **options)

    def interrupt(self, runtime, order):
        """It is interrupted once the runtime closes."""
        self.sleeping.clear()
        runtime.start(self.flow, {"order": order, "wait": "sleep"}, run_id=order, session=order)
        assert self.sleeping.wait(60)

    def fill(self, store, archive=None, **options):
        """Gives an anchor. With an `archive`, the first run is dropped for it."""
        with af.open_sync_runtime(store, **options) as runtime:
            for period in ("day", None):
                quota = af.Quota(period or "ever", calls=100, period=period, per="customer")
                runtime.set_quota(quota, by="ops")
            self.run(runtime, "dropped")
            if archive:
                assert runtime.archive(archive, drop=True, by="ops").dropped == 1
            self.run(runtime, "sealed", note=self.long_text)
            self.run(runtime, "erased", note="private")
            runtime.erase(run_id="erased", by="ops")
            for order in ("first", "second"):
                assert self.run(runtime, order, wait="ask").status == "waiting"
            for key in ("taken", "kept"):
                runtime.signal_session("talk", "go", key, idempotency_key=key)
            assert self.run(runtime, "signalled", wait="signal").outputs["reply"] == "taken"
            self.interrupt(runtime, "cut")
        with af.open_sync_runtime(store, **options) as runtime:
            return runtime.audit().head


def standing(runtime):
    """All that must be the same in a copy."""
    return {
        "runs": [(run.id, run.status, run.outputs, run.spent.calls) for run in runtime.runs()],
        "requests": [request.id for request in runtime.requests()],
        "quotas": runtime.quotas(),
        "items": runtime.session_items("talk"),
        "note": runtime.trace("sealed").inputs["note"],
        "events": runtime.sql("SELECT run_id, seq, hash FROM events ORDER BY position").rows,
    }
