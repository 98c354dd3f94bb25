"""Knowing the errors of async code that was written for the other event loop."""

from affidavit.actors.mail import loop
from affidavit.actors.usercode.errors import safe_text
from affidavit.contracts.refusals import Refusal

_SIGNS = {
    "asyncio": ("no running event loop", "There is no current event loop", "unrecognized yield"),
    "trio": ("must be called from async context", "Task got bad yield"),
}
_LONGEST_CHAIN = 50


def wrong_loop(error: BaseException) -> Refusal | None:
    """The refusal for an error that async code raised, if it only met the wrong loop."""
    running, needed = ("trio", "asyncio") if loop.on_trio() else ("asyncio", "trio")
    errors = [error]
    for each in errors:
        if isinstance(each, Refusal) and each.code == "backend.mismatch":
            return each
        if isinstance(each, RuntimeError | TypeError) and any(
            sign in safe_text(each) for sign in _SIGNS[needed]
        ):
            return Refusal(
                "backend.mismatch",
                f"The flow's code needs {needed}, and it is running on {running}. Give "
                f'--backend {needed} or backend="{needed}", or open the runtime under {needed}.',
            )
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        linked = (each.__cause__ or each.__context__, *members)
        if len(errors) < _LONGEST_CHAIN:
            errors += (inner for inner in linked if isinstance(inner, BaseException))
    return None
