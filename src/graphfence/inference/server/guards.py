"""Decides who may use the server. The checks wrap the whole app, so they cover every route."""

import hashlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from reprlib import repr as brief

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from graphfence.errors import InputError
from graphfence.inference.server.errors import ApiError, error_response

# Load balancers and Prometheus call these routes without a key.
_KEYLESS_PATHS = ("/health", "/metrics")
_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.:\[\]-]+)/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True, slots=True)
class Access:
    """Who may use a server that listens on `host`."""

    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    allow_anonymous: bool = False
    # The web pages that may call the server, each as `parse_origin` returns it.
    origins: tuple[str, ...] = ()

    @property
    def local_only(self) -> bool:
        """Whether the server's only protection is that it is reached from this machine alone."""
        return self.api_key is None and not self.allow_anonymous


def parse_origin(text: str) -> str:
    """Spells an origin that the user typed as a browser does in its Origin header."""
    if text == "*":
        return text
    if not (parts := _ORIGIN.fullmatch(text.strip().lower())):
        raise InputError(
            f"--allow-origin {brief(text)} is not an origin: "
            "give a scheme, a host and no path, as in http://localhost:3000"
        )
    host = parts["host"].removesuffix(_DEFAULT_PORTS.get(parts["scheme"], ""))
    return f"{parts['scheme']}://{host}"


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Wraps `app` in the checks of key, origin and host."""

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        error = _refusal(access, scope["path"], Headers(scope=scope))
        if error is None:
            await app(scope, receive, send)
        else:
            await error_response(scope, error)(scope, receive, send)

    if not access.origins:
        return check
    # CORS goes outside, because a preflight has no key and a page must be able to read a refusal.
    return CORSMiddleware(
        check,
        allow_origins=access.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after"],
    )


def _refusal(access: Access, path: str, headers: Headers) -> ApiError | None:
    if access.api_key is not None and _has_key(headers, access.api_key):
        return None
    # A page can point its own domain at 127.0.0.1 (DNS rebinding), but the Host header shows that.
    host = headers.get("host", "localhost").lower()
    is_local = _names_this_machine(host, access)
    if access.local_only and not is_local:
        reason = f"a server with no API key answers only as localhost, not as {brief(host)}"
        return ApiError(403, f"{reason}: set GRAPHFENCE_API_KEY, or pass --allow-anonymous")
    # CORS only hides the answer from a page. A text/plain POST would still be carried out.
    origin = headers.get("origin")
    is_own = is_local and origin == f"http://{host}"
    if origin is not None and not is_own and not {origin, "*"} & set(access.origins):
        reason = f"web pages from {brief(origin)} may not use this server"
        return ApiError(403, f"{reason}: name the origin with --allow-origin")
    if access.api_key is not None and path not in _KEYLESS_PATHS:
        message = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
        return ApiError(401, message, code="invalid_api_key")
    return None


def _has_key(headers: Headers, key: str) -> bool:
    def digest(text: str) -> bytes:
        # Digests are compared, so that the time taken does not reveal the key's length.
        return hashlib.sha256(text.strip().encode()).digest()

    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(digest(each), digest(key)) for each in offered)


def _names_this_machine(host_header: str, access: Access) -> bool:
    name = re.sub(r":\d+$", "", host_header).strip("[]")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in ("localhost", access.host.lower())
