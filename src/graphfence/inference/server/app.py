"""The routes. `guards.py` has checked the key, origin and host before a request gets here."""

import asyncio
from dataclasses import dataclass
from reprlib import repr as brief

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from graphfence.inference.server.answers import Answer, off_loop, send_json
from graphfence.inference.server.errors import (
    ApiError,
    error_response,
    is_anthropic_request,
    refusal,
)
from graphfence.inference.server.protocols.base import Endpoint, Query, Translation, to_json
from graphfence.inference.server.protocols.bodies import MAX_BODY_BYTES
from graphfence.inference.server.protocols.chat_completions import ChatCompletions
from graphfence.inference.server.protocols.completions import Completions
from graphfence.inference.server.protocols.messages.answer import CountTokens, Messages
from graphfence.inference.server.protocols.models import model_card, model_list
from graphfence.inference.server.protocols.responses.answer import Responses, ResponsesInputTokens
from graphfence.inference.server.protocols.tokens import Detokenize, Tokenize
from graphfence.inference.server.relay import Relay, Ticket
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ChatError

ENDPOINTS: tuple[type[Endpoint], ...] = (
    ChatCompletions,
    Completions,
    Responses,
    ResponsesInputTokens,
    Messages,
    CountTokens,
    Tokenize,
    Detokenize,
)
BODY_SECONDS = 120
# The status that the metrics give a request whose client disconnected, as nginx does.
_CLIENT_LEFT = 499


def make_app(model: ServedModel, relay: Relay) -> FastAPI:
    # FastAPI's documentation pages would load scripts from another host.
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    def add_route(endpoint: type[Endpoint]) -> None:
        @app.post(endpoint.path)
        async def post() -> Response:
            return _Exchange(model, relay, endpoint)

    for endpoint in ENDPOINTS:
        add_route(endpoint)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        for_anthropic = is_anthropic_request(request.scope)
        return JSONResponse(model_list(model, _context(model, relay), for_anthropic=for_anthropic))

    # A model's name may contain slashes.
    @app.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Response:
        _check_name(model, name)
        for_anthropic = is_anthropic_request(request.scope)
        return JSONResponse(model_card(model, _context(model, relay), for_anthropic=for_anthropic))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        relay.ready_engine()
        if relay.draining:
            raise ApiError(503, "the server is shutting down")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(relay.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


@dataclass
class _Exchange(Response):
    """Handles one POST request, and cancels its generations if the client disconnects.

    The request holds a place in the queue from before its body is read until its last token.
    """

    model: ServedModel
    relay: Relay
    endpoint: type[Endpoint]
    background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket, status = Ticket(), _CLIENT_LEFT
        try:
            self.relay.ready_engine()
            self.relay.hold(ticket, 1)
            data = await _body_bytes(Request(scope, receive))
            answering = asyncio.create_task(self._answer(ticket, data, send))
            # After the body, `receive` returns only when the client disconnects or is answered.
            leaving = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                leaving.cancel()
                answering.cancel()
            if answering.done():
                status = answering.result()
        except ClientDisconnect:
            pass
        except Exception as error:
            status = error.status if isinstance(error, ApiError) else 500
            raise
        finally:
            self.relay.release(ticket)
            self.relay.metrics.requests.labels(status).inc()

    async def _answer(self, ticket: Ticket, data: bytes, send: Send) -> int:
        model, relay = self.model, self.relay
        try:
            request = await off_loop(self.endpoint, model, data)
            _check_name(model, request.model_name)
            context = _context(model, relay)
            if isinstance(request, Query):
                await send_json(send, await off_loop(lambda: to_json(request.answer(context))))
                return 200
            assert isinstance(request, Translation)
            relay.hold(ticket, request.sequences)
            choices = await off_loop(request.start, context)
        except ChatError as error:
            raise refusal(self.endpoint.field_names.get(error.part, error.part), error) from error
        relay.submit(ticket, [choice.generation for choice in choices], request.streams)
        return await Answer(relay, ticket, request, choices).send(send)


async def _body_bytes(request: Request) -> bytes:
    too_large = f"the body has more than {MAX_BODY_BYTES:,} bytes: shorten or split the request"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive in {BODY_SECONDS} seconds") from None
    return bytes(data)


def _context(model: ServedModel, relay: Relay) -> int:
    """The most tokens that one sequence can have: the model's context, or all of the KV cache."""
    return min(model.checkpoint.spec.context, relay.ready_engine().statistics().cache_tokens)


def _check_name(model: ServedModel, name: str | None) -> None:
    if name and name != model.name:
        message = f"the model {brief(name)} does not exist: this server has {model.name}"
        raise ApiError(404, message, "model", "model_not_found")


async def _error_response(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}: see its log")
    return error_response(request.scope, error, headers)
