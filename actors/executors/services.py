"""What all the passes of one executors actor use."""

import threading
from collections.abc import Callable

from attrs import field, frozen

from affidavit.actors.custody import Custody
from affidavit.actors.mail import messages as m
from affidavit.actors.mail.channels import Inbox
from affidavit.actors.mail.loop import Tasks
from affidavit.actors.settings import Settings
from affidavit.actors.usercode.containment import Containment, Leash


@frozen
class Services:
    planner: Inbox[m.ToPlanner]
    custody: Custody
    containment: Containment
    settings: Settings
    tasks: Tasks
    soon: Callable[[Callable[[], object]], object]
    """Any thread can call it to have the runtime's loop run a function."""
    loop_thread: int
    writing: dict[Leash, m.Token] = field(factory=dict)
    """The writes whose code is executing."""

    def on_loop(self) -> bool:
        return threading.get_ident() == self.loop_thread
