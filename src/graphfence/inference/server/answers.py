"""Sends the choices of a request: whole, or as server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Send

from graphfence.errors import InputError
from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.protocol import Body, ChatBody
from graphfence.inference.server.relay import Relay, Ticket

Result = TypeVar("Result")

# Each thread is one more to share the interpreter with the engine.
_WORKERS = ThreadPoolExecutor(4, "graphfence-request")
# More log-probabilities than this would hold up other streams while they are written out.
_FEW_LOGPROBS = 256
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def off_loop(function: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, function, *arguments)


class Answer:
    """The status is sent with the first token, so what fails before that gets its own."""

    def __init__(
        self, relay: Relay, ticket: Ticket, body: Body, choices: Sequence[Choice], model: str
    ) -> None:
        self._relay, self._ticket, self._body, self._choices = relay, ticket, body, choices
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "model": model}
        self._head = _encode({**head, "created": int(time.time())}).removesuffix("}")
        # The n choices of a prompt share it.
        self._firsts = [choice.generation for choice in choices[:: body.n]]
        self._prompt_tokens = sum(len(first.request.prompt) for first in self._firsts)
        self._new_tokens = 0
        self._unfinished = len(choices)

    async def send(self, send: Send) -> int:
        """Returns the status, which for a stream may be that of its last event."""
        if self._body.stream:
            return await self._stream(send)
        while self._unfinished:
            self._unfinished -= len(await self._changed())
        data = await off_loop(self._whole) if self._is_heavy(self._choices) else self._whole()
        await _start(send, b"application/json", (b"content-length", b"%d" % len(data)))
        await send({"type": "http.response.body", "body": data})
        return 200

    async def _stream(self, send: Send) -> int:
        started, status = False, 200
        while self._unfinished:
            try:
                changed = await self._changed()
            except ApiError as error:
                if not started:
                    raise
                events, status, self._unfinished = _event(_encode(error.body())), error.status, 0
            else:
                heavy = self._is_heavy(changed)
                events = await off_loop(self._events, changed) if heavy else self._events(changed)
            if not self._unfinished:
                events += _event("[DONE]")
            if events:
                if not started:
                    await _start(send, b"text/event-stream", (b"cache-control", b"no-cache"))
                    started = True
                more = self._unfinished > 0
                await send({"type": "http.response.body", "body": events, "more_body": more})
        return status

    async def _changed(self) -> list[Choice]:
        ticket = self._ticket
        if self._relay.failure is None:
            await ticket.woken.wait()
        ticket.woken.clear()
        self._relay.ready_engine()
        changed = [self._choices[index] for index in sorted(ticket.changed)]
        ticket.changed.clear()
        for choice in changed:
            if (error := choice.generation.error) is not None:
                raise ApiError(400 if isinstance(error, InputError) else 500, str(error))
        return changed

    def _is_heavy(self, choices: Sequence[Choice]) -> bool:
        if (alternatives := self._firsts[0].request.logprobs) is None:
            return False
        count = sum(
            len(choice.generation.token_ids)
            - (choice.tokens_sent or -len(choice.generation.prompt_logprobs))
            for choice in choices
        )
        return count * (1 + alternatives) > _FEW_LOGPROBS

    def _whole(self) -> bytes:
        choices = ",".join(_encode(choice.whole()) for choice in self._choices)
        self._new_tokens = sum(choice.tokens_sent for choice in self._choices)
        return self._object(choices, self._usage()).encode()

    def _events(self, changed: Sequence[Choice]) -> bytes:
        options, events = self._body.stream_options, []
        for choice in changed:
            sent, finished = choice.tokens_sent, choice.finished
            piece = choice.piece()
            self._new_tokens += choice.tokens_sent - sent
            self._unfinished -= choice.finished - finished
            if piece is not None:
                usage = self._usage() if options.continuous_usage_stats else "null"
                events.append(_event(self._object(_encode(piece), usage)))
        if options.include_usage and not self._unfinished:
            events.append(_event(self._object("", self._usage())))
        return b"".join(events)

    def _object(self, choices: str, usage: str) -> str:
        return f'{self._head},"choices":[{choices}],"usage":{usage}}}'

    def _usage(self) -> str:
        cached = sum(first.cached_tokens for first in self._firsts)
        return (
            f'{{"prompt_tokens":{self._prompt_tokens},"completion_tokens":{self._new_tokens},'
            f'"total_tokens":{self._prompt_tokens + self._new_tokens},'
            f'"prompt_tokens_details":{{"cached_tokens":{cached}}}}}'
        )


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()


async def _start(send: Send, content_type: bytes, header: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", content_type), header]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
