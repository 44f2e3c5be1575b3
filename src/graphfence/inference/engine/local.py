"""An engine in this process: the only rank, or one of a job whose ranks run the same program."""

import zlib
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Weights
from graphfence.inference.engine.build import load_decoder, make_runner
from graphfence.inference.engine.job import alone, joined
from graphfence.inference.engine.memory import out_of_memory_explained
from graphfence.inference.engine.options import Options
from graphfence.inference.engine.request import Request
from graphfence.inference.engine.runner import Runner

Item = TypeVar("Item")
Task = Callable[[Runner, Request], Generator[Item, None, None]]


class LocalEngine:
    def __init__(self, weights: Weights, options: Options, ranks: int) -> None:
        with ExitStack() as stack:
            self._place = stack.enter_context(joined(options)) if ranks > 1 else alone(options)
            with out_of_memory_explained(self._place.group.rank):
                decoder = load_decoder(weights, options, self._place)
            self._runner = make_runner(decoder, options.mode)
            stack.callback(self._runner.close)
            self._stack = stack.pop_all()

    def run(self, task: Task[Item], request: Request) -> Generator[Item, None, None]:
        with out_of_memory_explained(self._place.group.rank):
            yield from task(self._runner, self._agreed(request))

    def close(self) -> None:
        self._stack.close()
        vars(self).pop("_runner", None)

    def _agreed(self, request: Request) -> Request:
        """With rank 0's seed. Ranks that were asked different things would hang, or mix them."""
        group = self._place.group
        if group.name is None:
            return request
        asked = (
            request.prompts,
            request.limits,
            replace(request.sampling, seed=0),
            sorted(request.stop),
        )
        mine = [zlib.crc32(repr(asked).encode()), request.sampling.seed]
        digests, seeds = group.stack(torch.tensor(mine, device=self._place.device)).T.tolist()
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise InputError(
                    f"ranks 0 and {rank} were given different prompts or settings: "
                    "make the same calls on every rank"
                )
        return replace(request, sampling=replace(request.sampling, seed=seeds[0]))
