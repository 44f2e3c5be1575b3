"""Sends the choices of a request: whole, or as server-sent events."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Send

from graphfence.errors import InputError
from graphfence.inference.server.choices import Choice
from graphfence.inference.server.errors import ApiError
from graphfence.inference.server.protocols.base import Translation, to_json
from graphfence.inference.server.relay import Relay, Ticket

Result = TypeVar("Result")

# Each thread is one more to share the interpreter with the engine.
_WORKERS = ThreadPoolExecutor(4, "graphfence-request")
# More log-probabilities than this would hold up other streams while they are written out.
_FEW_LOGPROBS = 256


async def off_loop(function: Callable[..., Result], *arguments: Any) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, function, *arguments)


class Answer:
    """A stream's status is sent with its first token, so an earlier failure gets its own status."""

    def __init__(
        self, relay: Relay, ticket: Ticket, translation: Translation, choices: Sequence[Choice]
    ) -> None:
        self._relay, self._ticket = relay, ticket
        self._translation, self._choices = translation, choices
        self._unfinished = len(choices)

    async def send(self, send: Send) -> int:
        """Returns the status, which for a stream may be that of its last event."""
        if self._translation.streams:
            return await self._stream(send)
        while self._unfinished:
            self._unfinished -= len(await self._changed())
        is_heavy = self._is_heavy(range(len(self._choices)))
        await send_json(send, await off_loop(self._whole) if is_heavy else self._whole())
        return 200

    async def _stream(self, send: Send) -> int:
        started, status = False, 200
        while self._unfinished:
            try:
                changed = await self._changed()
            except ApiError as error:
                if not started:
                    raise
                text, status = self._translation.stream_error(error), error.status
                self._unfinished = 0
            else:
                is_heavy = self._is_heavy(changed)
                text = await off_loop(self._events, changed) if is_heavy else self._events(changed)
            more = self._unfinished > 0
            if text or not more:
                if not started:
                    await _start(send, b"text/event-stream", (b"cache-control", b"no-cache"))
                    started = True
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        return status

    async def _changed(self) -> list[int]:
        """Waits for news, and returns the indices of the choices that have some."""
        ticket = self._ticket
        if self._relay.failure is None:
            await ticket.woken.wait()
        ticket.woken.clear()
        self._relay.ready_engine()
        changed = sorted(ticket.changed)
        ticket.changed.clear()
        for index in changed:
            if (error := self._choices[index].generation.error) is not None:
                raise ApiError(400 if isinstance(error, InputError) else 500, str(error))
        return changed

    def _is_heavy(self, indices: Sequence[int]) -> bool:
        if (alternatives := self._choices[0].generation.request.logprobs) is None:
            return False
        count = sum(
            len(choice.generation.token_ids)
            - (choice.tokens_taken or -len(choice.generation.prompt_logprobs))
            for choice in (self._choices[index] for index in indices)
        )
        return count * (1 + alternatives) > _FEW_LOGPROBS

    def _whole(self) -> str:
        answers = [choice.take() or [] for choice in self._choices]
        return to_json(self._translation.whole(answers))

    def _events(self, changed: Sequence[int]) -> str:
        pieces = []
        for index in changed:
            choice = self._choices[index]
            if (events := choice.take()) is not None:
                self._unfinished -= choice.finished
                pieces.append(self._translation.stream(index, events))
        if not self._unfinished:
            pieces.append(self._translation.stream_end())
        return "".join(pieces)


async def send_json(send: Send, text: str) -> None:
    data = text.encode()
    await _start(send, b"application/json", (b"content-length", b"%d" % len(data)))
    await send({"type": "http.response.body", "body": data})


async def _start(send: Send, content_type: bytes, header: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", content_type), header]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
