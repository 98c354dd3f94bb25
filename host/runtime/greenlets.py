"""Refusing a process whose threads or sockets gevent has replaced."""

import sys

from affidavit.contracts.refusals import Refusal

_NEEDED_AS_THEY_ARE = ("threading", "queue", "select", "selectors", "socket")


def check_unpatched() -> None:
    """trio can't start there, and asyncio's loop, kept by thread, seems every greenlet's."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and (patched := list(filter(monkey.is_module_patched, _NEEDED_AS_THEY_ARE))):
        raise Refusal(
            "backend.mismatch",
            f"gevent has patched this process ({', '.join(patched)}), and a runtime needs real "
            "threads for its store and its event loop. Run flows in a process that is not "
            "patched, such as a worker of `gunicorn -k gthread` or `celery -P threads`.",
        )
