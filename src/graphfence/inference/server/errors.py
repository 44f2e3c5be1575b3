"""Refusals and failures, in OpenAI's shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphfence.errors import InputError, one_line

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_MAX_MESSAGE, _MAX_PARAM = 500, 200


class ApiError(Exception):
    """`param` is the field of the request that is at fault. It and the message may quote the
    client, so both are cut."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(one_line(message, _MAX_MESSAGE))
        self.status, self.param, self.code = status, param and one_line(param, _MAX_PARAM), code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **fields}}


def refusal(param: str, reason: object, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param, code)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Lays the engine's complaints about its input on a field of the request."""
    try:
        yield
    except InputError as error:
        raise refusal(param, error) from error
