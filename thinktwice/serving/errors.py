"""Convert exceptions to error responses in OpenAI's format."""

import logging
import re
from typing import Any

import dspy

from thinktwice.backends import RefusalError, format_error, is_overflow
from thinktwice.core.budget import BudgetExceededError
from thinktwice.core.errors import (
    ConfigError,
    NoAnswerError,
    NoMajorityError,
    UnsupportedBackendError,
)
from thinktwice.sandbox.pool import WorkerStartError

logger = logging.getLogger(__name__)


class ApiError(Exception):
    """An error response: its HTTP `status`, and OpenAI's `message`, `code` and `param`."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ):
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def to_json(self) -> dict[str, Any]:
        """Return the response body."""
        error_type = "invalid_request_error" if self.status < 500 else "server_error"
        error_type = "rate_limit_error" if self.status == 429 else error_type
        return {
            "error": {
                "message": str(self),
                "type": error_type,
                "param": self.param,
                "code": self.code,
            }
        }


def convert_to_api_error(error: Exception) -> ApiError:
    """Map `error` to a response. A model server's message is forwarded only for a client error."""
    match error:
        case ApiError():
            return error
        case WorkerStartError():
            pass  # a server error, although it subclasses ConfigError
        case ConfigError() | UnsupportedBackendError() | dspy.LMUnsupportedFeatureError():
            return ApiError(400, str(error))
        case NoAnswerError() | NoMajorityError() | BudgetExceededError() | dspy.AdapterParseError():
            return ApiError(422, str(error), "no_answer")
        case dspy.LMError() if is_overflow(error):
            return ApiError(400, format_error(error), "context_length_exceeded", "messages")
        case dspy.LMRateLimitError():
            return ApiError(429, "The model's rate limit was exceeded.", "rate_limit_exceeded")
        case RefusalError():
            return ApiError(400, format_error(error), "content_filter")
        case dspy.LMInvalidRequestError() if error.status in (400, 422):
            return ApiError(400, re.sub(r"https?://\S+", "[address]", format_error(error)))
        case dspy.LMError():
            logger.error("%s", format_error(error))
            return ApiError(
                502, f"The model failed with {type(error).__name__}. See the server's log."
            )
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "Internal error. See the server's log.")
