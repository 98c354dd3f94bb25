"""Building a WHERE clause that both PostgreSQL and DuckDB take."""

from collections.abc import Iterable

from affidavit.contracts.labels import Labels
from affidavit.contracts.values.jsontext import dumps_text


class Conditions:
    """All its values are bound, as `$1`, `$2` and so on."""

    def __init__(self) -> None:
        self.values: list[object] = []
        self._parts = ["true"]

    def __str__(self) -> str:
        return " AND ".join(self._parts)

    def bound(self, value: object) -> str:
        self.values.append(value)
        return f"${len(self.values)}"

    def texts(self, values: Iterable[object]) -> str:
        return f"{self.bound([*map(str, values)])}::text[]"

    def add(self, condition: str, value: object) -> None:
        """`{}` stands for the value. With `None`, every row meets it."""
        if value is not None:
            self.require(condition.format(self.bound(value)))

    def require(self, condition: str) -> None:
        self._parts.append(condition)

    def one_of(self, column: str, texts: Iterable[str] | None) -> None:
        """With `None`, every row meets it."""
        if texts is not None:
            self.require(self.among(column, texts))

    def none_of(self, column: str, texts: Iterable[str]) -> None:
        self.require(f"NOT {self.among(column, texts)}")

    def among(self, column: str, texts: Iterable[str]) -> str:
        """For a few texts. DuckDB tests these as it scans, and would join with an array."""
        listed = ", ".join(self.bound(str(text)) for text in texts)
        return f"{column} IN ({listed})" if listed else "false"

    def having_labels(self, labels: Labels) -> str:
        """SQL for whether an `OpenRun` has them all. Quotes are escaped, so only a pair matches."""
        pairs = (self.bound(dumps_text(pair)) for pair in labels)
        return " AND ".join(f"strpos(coalesce(labels, ''), {p}) > 0" for p in pairs) or "true"
