"""Refusals and failures: their two shapes, OpenAI's and Anthropic's, and their line in the log."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from graphfence.errors import InputError, one_line

log = logging.getLogger(__name__)

# OpenAI's clients look for this code, and then drop old messages.
CONTEXT_EXCEEDED = "context_length_exceeded"

_MAX_MESSAGE, _MAX_PARAM = 470, 200
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_OPENAI_TYPES,
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# A client chooses its path and its fields' names, so only short and plain ones are logged.
_LOGGABLE = re.compile(r"[\w./\[\]-]{1,80}", re.ASCII)


class ApiError(Exception):
    """An error for the client. `param` is the field of the request that is at fault.

    `param` and the message may quote the client, so long ones are cut.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(one_line(message, _MAX_MESSAGE))
        self.status, self.param, self.code = status, param and one_line(param, _MAX_PARAM), code

    def openai_body(self) -> dict[str, Any]:
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _OPENAI_TYPES.get(self.status, default)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def anthropic_body(self) -> dict[str, Any]:
        # Clients look for these words, and then compact the conversation.
        prefix = "prompt is too long: " if self.code == CONTEXT_EXCEEDED else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        fields: dict[str, Any] = {"type": kind, "message": f"{prefix}{self}"}
        if self.code is not None:
            fields["details"] = {"error_code": self.code}
        return {"type": "error", "error": fields}


def refusal(param: str, reason: object, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param, code)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns an `InputError` into a refusal that names this field of the request."""
    try:
        yield
    except InputError as error:
        raise refusal(param, error) from error


def is_anthropic_request(scope: Scope) -> bool:
    """Anthropic's clients send their version header on every route, such as `/v1/models`."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(
    scope: Scope, error: ApiError, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    """Logs the error, and returns it in the shape of the request's protocol."""
    # A load balancer polls /health all the while that the model loads.
    if (scope["path"], error.status) != ("/health", 503):
        _log(scope, error)
    body = error.anthropic_body() if is_anthropic_request(scope) else error.openai_body()
    return JSONResponse(body, error.status, headers or _HEADERS.get(error.status))


def _log(scope: Scope, error: ApiError) -> None:
    """The error's message is left out, because it may quote the user's text."""

    def plain(text: str) -> str:
        return text if _LOGGABLE.fullmatch(text) else "(not shown)"

    log.warning(
        "refused %s %s with %d: %s%s",
        plain(scope["method"]),
        plain(scope["path"]),
        error.status,
        error.code or HTTPStatus(error.status).phrase.lower(),
        f" in {plain(error.param)}" if error.param else "",
    )
