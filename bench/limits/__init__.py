"""A measure gives figures, from a share of its stated size, a scratch folder and the options."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    limit: float | None = None

    def __str__(self):
        text = f"{self.what:<62}{self.value:>10,.2f} {self.unit:<8}"
        if self.limit is None:
            return text.rstrip()
        return f"{text}{'within' if self.value <= self.limit else 'OVER'} {self.limit:.3g}"


def accepted(run):
    if run.status != "accepted":
        raise AssertionError(run.reason)
    return run


def megabytes(field):
    """`VmRSS` is this process's memory now, and `VmHWM` its peak."""
    with open("/proc/self/status") as status:
        return next(int(row.split()[1]) for row in status if row.startswith(field)) * 1024 / 10**6
