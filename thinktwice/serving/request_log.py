"""The request log: one line of JSON for each request, with no prompt, reply or key."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError

from thinktwice.core.usage import Usage

USAGE_FIELDS = ("samples", "prompt_tokens", "completion_tokens", "cost", "estimated")

request_logger = logging.getLogger("thinktwice.serving.requests")
http_logger = logging.getLogger("thinktwice.serving.http")
"""The logger for aiohttp's server, which rejects malformed HTTP before any middleware runs."""


@dataclass
class RequestSummary:
    """The reportable values of a finished request.

    `route` and `model` are names that the server defines, never the client's text, so they are safe
    to log and bounded as metric labels. `usage` is None if no method or program started.
    """

    client: str | None
    method: str
    route: str
    model: str | None
    stream: bool
    status: int
    error: str | None
    seconds: float
    confidence: float | None
    accepted: bool | None
    usage: Usage | None


def enable_request_log() -> None:
    """Write the request log to stderr."""
    request_logger.addHandler(logging.StreamHandler())
    request_logger.setLevel(logging.INFO)
    request_logger.propagate = False


def log_request(summary: RequestSummary) -> None:
    """Log `summary` at the level INFO."""
    if not request_logger.isEnabledFor(logging.INFO):
        return
    fields = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **vars(summary)}
    usage = fields.pop("usage") or Usage()
    fields |= {name: getattr(usage, name) for name in USAGE_FIELDS}
    request_logger.info(json.dumps(fields, default=float))  # `confidence` may be a NumPy scalar


def _redact_parser_error(record: logging.LogRecord) -> bool:
    """Keep only a parser error's type, since its message quotes a header or a part of the body."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | RequestPayloadError):
        record.msg, record.exc_info = f"{record.msg}: {type(error).__name__}", None
    return True


http_logger.addFilter(_redact_parser_error)
