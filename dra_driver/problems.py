"""How every part of the driver says what is wrong, and what to do about it."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Base of each area's list of reasons. docs/troubleshooting.md has a row for every member."""


@dataclass(frozen=True)
class Problem:
    """A CamelCase reason, the cause, and the fix. Neither text ends in a full stop."""

    reason: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}; {self.remedy}"


class ProblemError(Exception):
    """A failure whose text is fit to show to a user as it stands."""

    def __init__(self, reason: str, message: str, remedy: str) -> None:
        self.problem = Problem(str(reason), message, remedy)
        super().__init__(str(self.problem))

    @classmethod
    def of(cls, problem: Problem) -> "ProblemError":
        return cls(problem.reason, problem.message, problem.remedy)
