"""Requests in, tokens out. The host stays ahead of a GPU, so reading and stopping never idle it."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from graphfence.distributed.launch.interrupts import interrupts_held
from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.engine.agreement import Agreement, News
from graphfence.inference.engine.delivery import deliver
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.masks import Masks
from graphfence.inference.engine.statistics import Statistics
from graphfence.inference.kernels.batch import PAGE_TOKENS, SMALL_BATCH
from graphfence.inference.runtime.options import Options
from graphfence.inference.scheduling.drafting import Drafting
from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.scheduler import Scheduler, Step
from graphfence.inference.scheduling.sequences import RunningSequence
from graphfence.inference.scheduling.speculating import SpeculativeScheduler
from graphfence.inference.workers.commands import (
    Collect,
    Forget,
    Grow,
    Launch,
    Sample,
    WarmUp,
    Workers,
)

log = logging.getLogger(__name__)
# While they are busy, the ranks of a job exchange their news once in so many steps.
_STEPS_A_ROUND = 8
# A cache that grows starts with this many pages, so that short calls never move it.
_FIRST_PAGES = 256


class Engine:
    """It has no thread: whoever wants a result steps it, for everybody.

    With no `pages` the cache grows on demand. With an `agreement` this is one of a job's engines.
    """

    def __init__(
        self,
        workers: Workers,
        options: Options,
        pages: int | None = None,
        agreement: Agreement | None = None,
        drafting: Drafting | None = None,
        weights: Weights | None = None,
    ) -> None:
        if options.draft is not None and drafting is None:
            raise InputError("a part of a model that runs alone takes no --draft: leave it out")
        self._workers, self._options, self._agreement = workers, options, agreement
        # For whoever reports how many bytes a step reads.
        self.weights = weights
        # While this is set, a call that would run a step gets an `InputError` with this message.
        self.refusal: str | None = None
        self._fixed_pages, self._grows, self._drafting = pages, pages is None, drafting
        self._masks = Masks(may_pause=agreement is None)
        self._scheduler = self._new_scheduler(pages or 0)
        self._submitted: deque[tuple[Generation, bool]] = deque()
        self._cancelled: deque[Generation] = deque()
        # Those that were taken from the queue and have not ended, with whether they have run.
        self._open: dict[Generation, bool] = {}
        self._in_flight: deque[Step[Generation]] = deque()
        self._counts, self._calls = Statistics(), 0
        self._turn, self._stepper = threading.Condition(), 0
        self._process = os.getpid()
        self._ended: GraphfenceError | None = None
        self._closed = self._is_paused = False
        # In a job, this stands for a call of `paused` until every rank has made that call.
        self._meeting: Generation | None = None

    @property
    def busy(self) -> bool:
        return bool(self._open or self._submitted)

    def submit(self, generation: Generation) -> None:
        """From any thread, with no wait."""
        self._require_usable()
        if not generation.done:
            on_main = threading.current_thread() is threading.main_thread()
            self._submitted.append((generation, on_main))

    def cancel(self, generation: Generation) -> None:
        """From any thread or finalizer, with no wait. It takes effect in a later step."""
        if not generation.done:
            self._cancelled.append(generation)

    def step(self) -> list[Generation]:
        """Returns those that changed. After Ctrl-C the engine goes on; an error fails them all."""
        with self._own_turn(lambda: False):
            self._require_ready()
            return self._step()

    def run_until(self, ready: Callable[[], bool]) -> None:
        """`ready` must come true by the time that all that was submitted has ended."""
        while True:
            with self._own_turn(ready) as needed:
                if not needed:
                    return
                self._require_ready()
                self._step()

    @contextmanager
    def paused(self, call: str) -> Iterator[tuple[Workers, Agreement | None]]:
        """Runs the open requests to their end, and then lends out the ranks. New requests wait.

        In a job every rank enters together, and `call` names what each of them is about to do.
        """
        # A rank that left early would leave its peers waiting.
        held = nullcontext() if self._agreement is None else interrupts_held()
        with self._own_turn(lambda: False), held:
            self._require_usable()
            self._require_unpaused()
            try:
                self._is_paused = True
                if self._agreement is not None:
                    self._meet(call)
                while self._scheduler.busy or self._in_flight:
                    self._step()
                yield self._workers, self._agreement
            finally:
                self._is_paused = False

    def forget_cache(self, pages: int = 0) -> None:
        """Starts a new scheduler, with no cached prefix or snapshot. The ranks hold `pages`."""
        self._counts.preemptions += self._scheduler.preemptions
        self._scheduler = self._new_scheduler(pages)

    def restore_cache(self) -> bool:
        """While paused: allocates a cache of fixed size again, and returns whether it fits."""
        wanted = self._fixed_pages or 0
        if self._scheduler.cache_pages < wanted:
            if self._workers.run(Grow(wanted, least=wanted)) < wanted:
                return False
            self.forget_cache(wanted)
        return True

    def warm_up(self) -> None:
        with self._own_turn(lambda: False):
            self._workers.run(WarmUp())

    def check(self) -> None:
        """Raises if a rank has died, frozen or got stuck. A server calls it while it is idle."""
        with self._own_turn(lambda: False):
            self._require_usable()
            self._workers.check()

    def statistics(self) -> Statistics:
        """From any thread, with no wait."""
        scheduler = self._scheduler
        return replace(
            self._counts,
            waiting=len(scheduler.waiting) + len(self._submitted),
            running=len(scheduler.running),
            cache_tokens=scheduler.cache_pages * PAGE_TOKENS,
            used_tokens=scheduler.used_tokens,
            preemptions=self._counts.preemptions + scheduler.preemptions,
        )

    def close(self) -> None:
        """It may be called again. In a forked child it does nothing."""
        if os.getpid() != self._process or self._closed:
            return
        self._closed, self._ended = True, InputError("this LLM is closed: make a new one")
        with self._own_turn(lambda: False):
            self._fail_all(GraphfenceError("this request was ended by close"))
            if self._agreement is not None:
                self._agreement.close()
            self._masks.close()
            self._workers.close()

    @contextmanager
    def _own_turn(self, ready: Callable[[], bool]) -> Iterator[bool]:
        """Yields False, with no turn taken, as soon as `ready`: another thread's step may do it."""
        self._require_own_process()
        thread = threading.get_ident()
        is_nested = self._stepper == thread
        try:
            with self._turn:
                while not (done := ready()) and self._stepper not in (0, thread):
                    self._turn.wait()
                if not done:
                    self._stepper = thread
            yield not done
        finally:
            if self._stepper == thread and not is_nested:
                with self._turn:
                    self._stepper = 0
                    self._turn.notify_all()

    def _meet(self, call: str) -> None:
        """Steps until all ranks make this call. It is offered and matched as a request would be."""
        self._meeting = meeting = Generation(Request((), 1, cache_scope=call), None, 0)
        self._submitted.appendleft((meeting, threading.current_thread() is threading.main_thread()))
        while not meeting.done:
            self._step()
        if isinstance(meeting.error, InputError):
            raise InputError(f"not every rank has called {call}: make the same calls on every rank")
        if meeting.error is not None:
            raise meeting.error

    def _step(self) -> list[Generation]:
        self._require_usable()
        # A rank that left a step half done would leave its peers in a collective.
        with nullcontext() if self._agreement is None else interrupts_held():
            try:
                with interrupts_held():
                    changed = self._take_news()
                awaiting = self._launch()
                if not self._in_flight:
                    self._masks.wait_a_moment()
                result = self._workers.run(Collect()) if self._in_flight else None
                with interrupts_held():
                    changed |= self._refuse()
                    if result is not None:
                        step = self._in_flight.popleft()
                        changed |= deliver(
                            step, result, self._scheduler, self._counts, self._options
                        )
                        advanced = (each.sequence.owner for each in step.choosing if each.live)
                        self._masks.start_slow_masks(advanced)
                    self._retire([each for each in changed if each.done])
                    if awaiting is not None:
                        self._workers.run(Sample(self._masks_of(awaiting)))
                return list(changed)
            except BaseException as error:
                self._recover(error)
                raise

    def _take_news(self) -> dict[Generation, None]:
        self._calls += 1
        idle = not self._scheduler.busy
        if self._agreement is not None and not idle and self._calls % _STEPS_A_ROUND:
            return {}
        # In this order, so that none is cancelled that was not yet seen.
        cancelled = {self._cancelled.popleft() for _ in range(len(self._cancelled))}
        count = len(self._submitted)
        if self._is_paused:
            count = int(count > 0 and self._submitted[0][0] is self._meeting)
            self._cancelled += [each for each in cancelled if each not in self._open]
            cancelled &= self._open.keys()
        submitted = [self._submitted.popleft() for _ in range(count)]
        self._open |= {generation: False for generation, _ in submitted}
        if self._agreement is not None:
            news = self._agreement.exchange(submitted, cancelled, idle)
        else:
            news = News(
                [(each, each.request) for each, _ in submitted],
                [(each, GraphfenceError("this request was cancelled")) for each in cancelled],
            )
        for generation, request in news.joining:
            if generation is self._meeting:
                generation.done = True
                self._retire([generation])
            else:
                self._scheduler.add(generation, request)
        for generation, error in news.leaving:
            generation.fail(error)
        left = dict.fromkeys(generation for generation, _ in news.leaving)
        self._retire(list(left))
        return left

    def _launch(self) -> Step[Generation] | None:
        """Fills the pipeline. Returns the last step if it awaits its masks."""
        self._masks.resume_ready()
        while self._has_room() and (step := self._scheduler.plan()):
            if not self._counts.steps:
                log.info("generating")
            self._counts.steps += 1
            for running in step.admitted:
                if not self._open[generation := running.sequence.owner]:
                    self._open[generation], generation.cached_tokens = True, running.reused
                    self._counts.prompt_tokens += len(generation.request.prompt)
                    self._counts.cached_tokens += running.reused
            plan, constrained = step.plan, _constrained(step)
            # The token before a mask may still be on the device. The forward pass does not wait.
            awaits_masks = not plan.drafts and any(each.unconfirmed > 1 for each in constrained)
            if awaits_masks:
                plan = plan._replace(awaits_masks=True)
            elif constrained:
                plan = plan._replace(masks=self._masks_of(step))
            self._in_flight.append(step)
            self._workers.run(Launch(plan))
            if awaits_masks:
                return step
        return None

    def _has_room(self) -> bool:
        in_flight = self._in_flight
        # A step's masks may depend only on the oldest step in flight, which is collected next.
        if len(in_flight) > 1 and self._drafting is None and _constrained(in_flight[-1]):
            return False
        return len(in_flight) < self._depth()

    def _masks_of(self, step: Step[Generation]) -> tuple[tuple[int, bytes], ...]:
        live = [running for running in _constrained(step) if running.live]
        masks = self._masks.compute([running.sequence.owner for running in live])
        return tuple((running.slot, mask) for running, mask in zip(live, masks, strict=True))

    def _depth(self) -> int:
        """A long step leaves the host time enough, and each one in flight delays a newcomer."""
        if self._options.device != "cuda" or not self._in_flight:
            return 1
        plan = self._in_flight[-1].plan
        return 2 if plan.chunks or len(plan.decodes) > SMALL_BATCH else 3

    def _refuse(self) -> dict[Generation, None]:
        refused, self._scheduler.refused = self._scheduler.refused, []
        held = self._scheduler.cache_pages * PAGE_TOKENS
        remedy = "use more memory or ranks" if self._grows else "raise --cache-tokens"
        for generation, tokens in refused:
            generation.fail(
                InputError(
                    f"a request needs room for {tokens} tokens, but the whole cache holds {held}: "
                    f"shorten it, or {remedy}"
                )
            )
        return dict.fromkeys(generation for generation, _ in refused)

    def _retire(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._open.pop(generation, None)
            self._scheduler.remove(generation)
            self._masks.remove(generation)
            if self._agreement is not None:
                self._agreement.ended(generation)

    def _recover(self, error: BaseException) -> None:
        """Starts again with an empty cache, because the step may have run only in part."""
        if isinstance(error, Exception) or self._agreement is not None:
            self._fail_all(error)
        if self._agreement is not None:
            self._ended = GraphfenceError("the ranks of this model are out of step: load it again")
            return
        with interrupts_held():
            self.forget_cache(self._scheduler.cache_pages)
            self._in_flight.clear()
            self._retire([each for each in self._open if each.done])
            for each in self._open:
                self._scheduler.add(each, each.request, tuple(each.token_ids))
            self._workers.run(Forget())

    def _fail_all(self, error: BaseException) -> None:
        submitted = [self._submitted.popleft()[0] for _ in range(len(self._submitted))]
        for generation in (*self._open, *submitted):
            generation.fail(error)
        self._retire(list(self._open))

    def _new_scheduler(self, pages: int) -> Scheduler[Generation]:
        def grow(wanted: int) -> int:
            return workers.run(Grow(max(wanted, _FIRST_PAGES)))

        workers = self._workers
        cache = PAGE_TOKENS, pages, grow if self._grows else None
        layout: dict[str, Any] = {
            "slots": workers.layout.limits.slots,
            "step_tokens": workers.layout.limits.tokens,
            "windows": workers.layout.windows,
            "pages_per_state": workers.layout.pages_per_state,
            "rope_switch": workers.layout.rope_switch,
        }
        scheduler: Scheduler[Generation]
        if self._drafting is None:
            scheduler = Scheduler(*cache, **layout)
        else:
            scheduler = SpeculativeScheduler(self._drafting, *cache, **layout)
        scheduler.paused = self._masks.paused
        return scheduler

    def _require_ready(self) -> None:
        self._require_usable()
        self._require_unpaused()
        if self.refusal is not None:
            raise InputError(self.refusal)

    def _require_unpaused(self) -> None:
        """Other threads wait for their turn, so only the thread that paused can get here."""
        if self._is_paused:
            raise InputError("this LLM cannot be called from inside update_weights: call it after")

    def _require_usable(self) -> None:
        self._require_own_process()
        if self._ended is not None:
            raise type(self._ended)(*self._ended.args)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise InputError(
                "this LLM belongs to the process that made it, and this is a forked child: "
                "call it from the parent, or make a new one in a spawned process"
            )


def _constrained(step: Step[Generation]) -> list[RunningSequence[Generation]]:
    """The sequences that sample under a grammar in this step."""
    return [running for running in step.choosing if running.sequence.request.grammar is not None]
