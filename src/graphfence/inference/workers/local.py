"""The rank that runs in this process, whether it is the only one or one of a job."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

import torch

from graphfence.distributed.group import Group
from graphfence.distributed.launch.watchdog import Heartbeat
from graphfence.errors import InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import Place, alone, joined
from graphfence.inference.runtime.loaded import LoadedModel
from graphfence.inference.runtime.memory import (
    affordable_limits,
    affordable_pages,
    out_of_memory_explained,
)
from graphfence.inference.runtime.modes import MODE_CLASSES
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.page_layout import PageLayout, by_window, single_table
from graphfence.inference.runtime.passes import Passes
from graphfence.inference.runtime.proposers import Draft, ModelProposer, NgramProposer, Proposer
from graphfence.inference.runtime.runner import Result, Runner
from graphfence.inference.scheduling.limits import StepLimits
from graphfence.inference.scheduling.plan import Plan
from graphfence.inference.workers.commands import Answer, Command

log = logging.getLogger(__name__)
_COMPILING_MODES = ("compile", "reduce-overhead")


class Local:
    """Runs commands on this rank.

    `leave` takes the rank out of its job, and is called after the runner has released its graphs.
    With `may_compile`, any step may take as long as a compilation until the rank has warmed up.
    """

    def __init__(
        self,
        model: LoadedModel,
        place: Place,
        leave: Callable[[], None] = lambda: None,
        may_compile: bool = False,
    ) -> None:
        self.place, self.model, self._leave = place, model, leave
        self._may_compile = may_compile
        self.layout = model.runner.cache.layout
        self._launched: deque[Callable[[], Result]] = deque()
        model.runner.on_compile = lambda: log.info("compiling")

    @property
    def _runner(self) -> Runner:
        return self.model.runner

    @classmethod
    def load(
        cls,
        weights: Weights,
        options: Options,
        ranks: int,
        draft: Draft | None = None,
        heartbeat: Heartbeat | None = None,
    ) -> Self:
        with ExitStack() as stack:
            place = stack.enter_context(joined(options, heartbeat)) if ranks > 1 else alone(options)
            with place.working("load"), out_of_memory_explained(place.group.rank):
                model = _load(weights, draft, options, place)
            return cls(model, place, stack.pop_all().close, options.mode in _COMPILING_MODES)

    def run(self, command: Command[Answer]) -> Answer:
        timeout = "load" if command.is_slow or self._may_compile else "step"
        with (
            self.place.working(timeout, command.on_every_rank),
            out_of_memory_explained(self.place.group.rank),
        ):
            return command.run(self)

    def grow(self, pages: int, least: int = 0) -> int:
        runner, place = self._runner, self.place
        pages = min(pages, affordable_pages(runner.decoder, runner.cache, _sharers(place)))
        if place.group.name is not None:
            # The runner's stream may still be running collectives of this group.
            runner.synchronize()
            [pages] = _least_of_ranks([pages], place)
        if pages > runner.cache.pages and pages >= least:
            runner.grow(pages)
        return max(pages, runner.cache.pages)

    def launch(self, plan: Plan) -> None:
        self._launched.append(self._runner.launch(plan))

    def sample(self, masks: Sequence[tuple[int, bytes]]) -> None:
        self._runner.sample(masks)

    def collect(self) -> Result:
        return self._launched.popleft()()

    def forget(self) -> None:
        self._launched.clear()

    def warm_up(self) -> None:
        self._runner.warm_up()
        self._may_compile = False

    def check(self) -> None:
        self.place.check()

    def close(self) -> None:
        self.forget()
        try:
            vars(self).pop("model").close()
        finally:
            self._leave()


def _load(weights: Weights, draft: Draft | None, options: Options, place: Place) -> LoadedModel:
    decoders = [load_decoder(weights, options, place)]
    if draft is not None and draft.weights is not None:
        decoders.append(_load_draft(draft.weights, options, place))
    layout = by_window(decoders[0].spec)
    # A draft model shares the page table, and the n-gram lookup needs one that keeps every page.
    if len(decoders) > 1 or (draft is not None and layout.windows[0]):
        layout = single_table(decoders[0].spec)
    own = affordable_limits(decoders[0], _sharers(place))
    # One scheduler plans for all ranks, so all take the limits of the rank with the least memory.
    layout = replace(layout, limits=StepLimits(*_least_of_ranks(own, place)))
    return LoadedModel(
        weights, decoders, partial(_new_runner, decoders, draft, options.mode, layout)
    )


def _load_draft(weights: Weights, options: Options, place: Place) -> Decoder:
    try:
        weights.spec.shards(place.group.size)
    except InputError:
        # The draft model has fewer heads than there are ranks, so every rank runs all of it.
        place = replace(place, group=Group())
    # Rounding in the draft model changes no output, so it need not be exact.
    return load_decoder(weights, replace(options, exact=False), place)


def _new_runner(
    decoders: Sequence[Decoder], draft: Draft | None, mode_name: str, layout: PageLayout
) -> Runner:
    proposer: Callable[[Passes], Proposer] | None = None
    if draft is not None and draft.weights is not None:
        proposer = partial(ModelProposer, max_tokens=draft.tokens, decoder=decoders[1])
    elif draft is not None:
        proposer = partial(NgramProposer, max_tokens=draft.tokens)
    mode = MODE_CLASSES[mode_name](decoders[0].device)
    return Runner(decoders[0], mode, layout=layout, proposer=proposer)


def _sharers(place: Place) -> int:
    """How many ranks draw on this rank's memory."""
    return place.group.size if place.device.type == "cpu" or place.shares_gpu else 1


def _least_of_ranks(numbers: Sequence[int], place: Place) -> list[int]:
    if place.group.name is None:
        return list(numbers)
    return place.group.stack(torch.tensor(numbers, device=place.device)).amin(0).tolist()
