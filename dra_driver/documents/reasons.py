"""Why a file cannot be read."""

from dra_driver.problems import ProblemError, Reason


class FileReason(Reason):
    UNREADABLE = "FileUnreadable"
    SYNTAX = "FileSyntaxInvalid"


class FileError(ProblemError):
    """A problem at a place in a file. The line is 0 if it concerns the whole file."""

    def __init__(self, source: str, line: int, reason: str, message: str, remedy: str) -> None:
        super().__init__(reason, message, remedy)
        self.source = source
        self.line = line
