"""The exit statuses of the commands."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """Typer itself exits with 2 for a usage error, and with 130 for Ctrl-C."""

    SUCCESS = 0
    ERROR = 1
    SPENDING_LIMIT = 3
    FAILED_ROWS = 4
    AWAITING_REVIEW = 5
