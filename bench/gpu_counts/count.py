"""One row of the table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Count:
    what: str
    value: float
    limit: float  # the most that the tests allow
    unit: str = ""

    @property
    def holds(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        value, limit = (f"{each:.3g} {self.unit}".strip() for each in (self.value, self.limit))
        return f"| {self.what} | {value} | {limit}{'' if self.holds else ', EXCEEDED'} |"
