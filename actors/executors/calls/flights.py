"""Work in a task of its own, which lands even if its caller has stopped waiting."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from affidavit.actors.executors.attempt import Flight, Place
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Reply
from affidavit.contracts.refusals import Refusal
from affidavit.contracts.vocabulary import Cut

T = TypeVar("T")


def launch(
    place: Place,
    flight: Flight,
    work: Callable[[], Awaitable[T]],
    on_landing: Callable[[], None] | None = None,
) -> Reply[T]:
    attempt = place.attempt
    reply: Reply[T] = Reply()

    async def run() -> None:
        try:
            outcome = await work()
            # A call that was cut along with the tool that made it leaves the rest to that tool.
            with_its_tool = flight.outer and (flight.leash.pulled or flight.leash.expired)
            if isinstance(outcome, m.Parked) and not (with_its_tool or flight.cut is Cut.ABANDONED):
                attempt.suspend(answerable=outcome.answerable)
            reply.send(outcome)
        except Refusal as refusal:
            reply.fail(refusal)
        attempt.land(flight)
        if on_landing is not None:
            on_landing()

    attempt.shop.tasks.start_soon(run)
    return reply


async def fly(place: Place, flight: Flight, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` in its own task. If the caller is cancelled, the work is cut and still lands."""
    reply = launch(place, flight, work)
    try:
        return await reply.wait()
    except Refusal:
        raise
    except BaseException:
        abandon(place, flight)
        raise


def abandon(place: Place, flight: Flight) -> None:
    flight.stop(Cut.STOPPED if place.attempt.refusal(place) else Cut.ABANDONED)
