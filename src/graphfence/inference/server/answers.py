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

# The pool is small, because every busy thread competes with the engine for the GIL.
_WORKERS = ThreadPoolExecutor(4, "graphfence-request")
# Encoding more log-probabilities than this on the event loop would delay the other streams.
_MAX_LOGPROBS_ON_LOOP = 256


async def off_loop(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs slow work, such as tokenizing, in a thread, so that the event loop stays responsive."""
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, function, *arguments)


class Answer:
    """Sends the answer to one request.

    A stream's HTTP status is sent only with its first token. So a request that fails before then
    gets an error status, and not a 200 followed by an error event.
    """

    def __init__(
        self, relay: Relay, ticket: Ticket, translation: Translation, choices: Sequence[Choice]
    ) -> None:
        self._relay, self._ticket = relay, ticket
        self._translation, self._choices = translation, choices
        self._unfinished = len(choices)

    async def send(self, send: Send) -> int:
        """Returns the status for the metrics. A stream that fails midway counts as its error."""
        if self._translation.streams:
            return await self._stream(send)
        while self._unfinished:
            self._unfinished -= len(await self._wait_for_changes())
        is_heavy = self._is_heavy(range(len(self._choices)))
        await send_json(send, await off_loop(self._whole) if is_heavy else self._whole())
        return 200

    async def _stream(self, send: Send) -> int:
        started, status = False, 200
        while self._unfinished:
            try:
                changed = await self._wait_for_changes()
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
                    await _send_headers(send, b"text/event-stream", (b"cache-control", b"no-cache"))
                    started = True
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        return status

    async def _wait_for_changes(self) -> list[int]:
        """Waits until a choice has new tokens or has ended, and returns the indices of those."""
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
        """Whether these choices have too many unsent log-probabilities to encode on the loop."""
        request = self._choices[0].generation.request
        if request.logprobs is None and not request.scores_prompt:
            return False
        count = 0
        for choice in (self._choices[index] for index in indices):
            count += len(choice.generation.token_ids) - choice.tokens_taken
            if choice.tokens_taken == 0:
                count += len(choice.generation.prompt_logprobs)
        return count * (1 + request.scored_alternatives) > _MAX_LOGPROBS_ON_LOOP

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
    await _send_headers(send, b"application/json", (b"content-length", b"%d" % len(data)))
    await send({"type": "http.response.body", "body": data})


async def _send_headers(send: Send, content_type: bytes, header: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", content_type), header]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
