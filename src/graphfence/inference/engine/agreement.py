"""Keeps the engines in step when every rank of a job runs the same program.

Each rank has its own scheduler, and the schedulers stay equal only if requests join and leave at
the same step. Threads, the garbage collector and Ctrl-C act at different times on each rank. So at
fixed steps the ranks exchange what was submitted and cancelled. A request joins once every rank
has offered it, and leaves once any rank has cancelled it.
"""

import json
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import count
from typing import NamedTuple

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.engine.generation import Generation
from graphfence.inference.runtime.job import Place
from graphfence.inference.scheduling.request import Request

# How long a request waits for a thread on each other rank to submit the same one.
_OFFER_SECONDS = 60
_SAME_CALLS = "make the same calls on every rank"


class Offer(NamedTuple):
    """A request that one rank has submitted, as the other ranks see it."""

    digest: str
    seed: int
    from_main_thread: bool


@dataclass(frozen=True, slots=True)
class News:
    """The requests that join the scheduler at this step, and those that leave it."""

    joining: list[tuple[Generation, Request]]
    leaving: list[tuple[Generation, GraphfenceError]]


class Agreement:
    def __init__(self, place: Place) -> None:
        self._place, self._rank = place, place.group.rank
        # For each rank, the offers that are not yet matched, keyed by serial number.
        self._offers: list[dict[int, Offer]] = [{} for _ in range(place.group.size)]
        self._own: dict[int, tuple[Generation, float]] = {}
        self._serials = count()
        # The requests that have joined, keyed by rank 0's serial number, and the inverse mapping.
        self._joined: dict[int, Generation] = {}
        self._numbers: dict[Generation, int] = {}

    def exchange(
        self, submitted: list[tuple[Generation, bool]], cancelled: set[Generation], idle: bool
    ) -> News:
        """Each of `submitted` is paired with whether the main thread submitted it."""
        news, now, offered = News([], []), time.monotonic(), []
        for generation, from_main in submitted:
            self._own[serial := next(self._serials)] = generation, now
            offered.append((serial, *_offer(generation.request, from_main)))
        withdrawn = [
            serial
            for serial, (generation, since) in self._own.items()
            if generation in cancelled or now > since + _OFFER_SECONDS
        ]
        unmatched = InputError(f"not every rank was given this prompt: {_SAME_CALLS}")
        news.leaving.extend((self._own.pop(serial)[0], unmatched) for serial in withdrawn)
        dropped = sorted(self._numbers[each] for each in cancelled if each in self._numbers)
        on_main = threading.current_thread() is threading.main_thread()
        everyone = self.gather([offered, withdrawn, dropped, on_main])

        for rank, (offered, withdrawn, dropped, _) in enumerate(everyone):
            self._offers[rank] |= {serial: Offer(*fields) for serial, *fields in offered}
            for serial in withdrawn:
                del self._offers[rank][serial]
            error = GraphfenceError(f"rank {rank} cancelled this request")
            news.leaving.extend((self._joined[n], error) for n in dropped if n in self._joined)
        if all(on_main for *_, on_main in everyone):
            self._refuse_differences(news, idle)
        self._match(news)
        return news

    def ended(self, generation: Generation) -> None:
        if generation in self._numbers:
            del self._joined[self._numbers.pop(generation)]

    def close(self) -> None:
        with self._place.waiting():
            self._place.peers.leave()

    def gather(self, own: list) -> list[list]:
        """Every rank's list. Outside `exchange`, call it only while the engine is paused."""
        with self._place.waiting():
            everyone = self._place.peers.gather(json.dumps(own).encode(), self._place.check)
        return list(map(json.loads, everyone))

    def _refuse_differences(self, news: News, idle: bool) -> None:
        """Fails the main threads' requests if they differ. All wait here, so no more can come."""
        asked = [
            {serial: offer.digest for serial, offer in offers.items() if offer.from_main_thread}
            for offers in self._offers
        ]
        digests = [list(each.values()) for each in asked]
        differing = [rank for rank, each in enumerate(digests) if each != digests[0]]
        # After Ctrl-C, one rank may be a step further than another, and in its next call.
        if not differing or not (idle or all(asked)):
            return
        error = InputError(
            f"ranks 0 and {differing[0]} were given different prompts or settings: {_SAME_CALLS}"
        )
        news.leaving.extend((self._own.pop(serial)[0], error) for serial in asked[self._rank])
        for offers, serials in zip(self._offers, asked, strict=True):
            for serial in serials:
                del offers[serial]

    def _match(self, news: News) -> None:
        queues: list[dict[str, deque[int]]] = [defaultdict(deque) for _ in self._offers]
        for queue, offers in zip(queues, self._offers, strict=True):
            for serial, offer in offers.items():
                queue[offer.digest].append(serial)
        for number, offer in list(self._offers[0].items()):
            if not all(queue[offer.digest] for queue in queues):
                continue
            serials = [queue[offer.digest].popleft() for queue in queues]
            for offers, serial in zip(self._offers, serials, strict=True):
                del offers[serial]
            generation, _ = self._own.pop(serials[self._rank])
            self._joined[number], self._numbers[generation] = generation, number
            news.joining.append((generation, _with_seed(generation.request, offer.seed)))


def _offer(request: Request, from_main_thread: bool) -> Offer:
    """Rank 0's seed is used, so seeds are compared only to tell threads' requests apart."""
    told_apart = request.seeded and not from_main_thread
    compared = request if told_apart else _with_seed(request, 0)
    digest = blake2b(ascii(compared).encode(), digest_size=16).hexdigest()
    return Offer(digest, request.sampling.seed, from_main_thread)


def _with_seed(request: Request, seed: int) -> Request:
    return replace(request, sampling=replace(request.sampling, seed=seed))
