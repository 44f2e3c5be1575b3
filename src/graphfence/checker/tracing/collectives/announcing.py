"""Tells the watcher what this rank is about to do with a group, since that may block or abort."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import NEW_GROUP, Call, Left, Made
from graphfence.checker.analysis.findings import Location
from graphfence.checker.tracing.patching import Patches
from graphfence.checker.tracing.threads.stalls import Stalls
from graphfence.checker.tracing.tracer import Tracer
from graphfence.compat import groups


class Announcer:
    def __init__(self, tracer: Tracer, stalls: Stalls) -> None:
        self._tracer, self._stalls = tracer, stalls
        # Names are used again after destroy_process_group.
        self._generations: Counter[str] = Counter()

    def install(self, patches: Patches) -> None:
        patches.around(dist.ProcessGroup, "shutdown", self._shutdown)
        patches.around(*groups.MAKE_GROUP, self._make_group)

    def queue(self, group: dist.ProcessGroup, backend: str) -> str:
        """The name under which the ranks count their launches on this group."""
        return f"{self._generation(group)}/{backend}"

    def launch(
        self,
        token: int,
        group: dist.ProcessGroup,
        backend: str,
        location: Location,
        stream: str | None,
        **fields: Any,
    ) -> None:
        tracer, graph = self._tracer, None
        after: tuple[int, ...] = ()
        with tracer.caught_up() as detector:
            detector.rank = dist.get_rank()
            if stream is not None:
                graph = detector.capture_on(stream)
                if graph is None:
                    after = detector.ahead_of(ev.Synchronize(tracer.thread(), (stream,)), 2)
        queue = self.queue(group, backend)
        call = self._call(token, queue, members_of(group), location, after=after, **fields)
        if graph is None:
            tracer.counts["collectives"] += 1
            tracer.publish(call)
        else:
            tracer.captured[graph].append(call)

    def _call(
        self, token: int, queue: str, members: Sequence[int], location: Location, **fields: Any
    ) -> Call:
        lane = ev.shown(self._tracer.thread())
        return Call(
            token, queue, tuple(members), location=location, lane=lane, at=time.time(), **fields
        )

    def _make_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Groups are named by a running number. Gloo blocks until all members have come."""
        _, group_rank, members, backend, _, name = (*args, kwargs.get("group_name"))[:6]
        if not members or (world := dist.group.WORLD) is None:
            return original(*args, **kwargs)
        tracer, token = self._tracer, self._tracer.token()
        shown = f"{NEW_GROUP}({list(members)}, {backend})"
        terms = ("members", str(list(members))), ("backend", str(backend))
        fields: dict[str, Any] = {"name": NEW_GROUP, "form": shown, "shown": shown, "terms": terms}
        call = self._call(token.id, str(name), members_of(world), tracer.locate(), **fields)
        tracer.publish(Made(self._generation(world), call))
        if group_rank is None or "gloo" not in str(backend):
            return original(*args, **kwargs)
        words = dict.fromkeys(("name", "form", "shown"), NEW_GROUP)
        tracer.publish(self._call(token.id, f"{name}@new", members, tracer.locate(), **words))
        with self._stalls.blocked([token.id]):
            return original(*args, **kwargs)

    def _shutdown(self, original: Callable[..., Any], group: dist.ProcessGroup) -> None:
        if members_of(group):
            self._tracer.publish(Left(self._generation(group)))
            self._generations[group.group_name] += 1
        original(group)

    def _generation(self, group: dist.ProcessGroup) -> str:
        return f"{group.group_name}@{self._generations[group.group_name]}"


def members_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    """Nothing for a group that torch.distributed did not make."""
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return ()
