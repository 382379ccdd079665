"""A request's failure, in OpenAI's shape."""

import logging
from typing import Any

from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

BEYOND_TOKENS = "context_length_exceeded"
TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """The client gets this status and message. `param` names the request's field that is at fault."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote half of a surrogate pair
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


class ContextLengthExceeded(ApiError):
    """Agent libraries know this error by its code, or by its first words."""

    def __init__(
        self,
        num_prompt_tokens: int,
        num_new_tokens: int,
        context: int,
        advice: str = "Shorten the prompt, or lower max_tokens.",
    ) -> None:
        message = (
            f"This model's maximum context length is {context} tokens. The prompt has at least {num_prompt_tokens}, "
            f"and the response needs room for {num_new_tokens}. {advice}"
        )
        super().__init__(400, message, BEYOND_TOKENS, "messages")
        self.num_prompt_tokens = num_prompt_tokens


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param} {problem}", "invalid_value", param)


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param} is not supported: {reason}", "unsupported_parameter", param)


def as_api_error(error: Exception) -> ApiError:
    """Return what the client is told of any error. The cause of one that is not the client's goes only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):
        return ApiError(400, "The request is nested too deeply.")
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed. Its log says why.")
