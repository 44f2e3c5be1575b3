"""What can be timed. Each contender is loaded alone, and generates for a batch of token ids."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from graphfence.bench.baseline import CpuBaseline, GpuBaseline
from graphfence.bench.hugging_face import transformers_model
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint, find_weights
from graphfence.inference.engine import loop
from graphfence.inference.engine.build import load_decoder, make_runner
from graphfence.inference.engine.job import alone
from graphfence.inference.engine.llm import LLM
from graphfence.inference.engine.options import MODES, Options, resolve_options
from graphfence.inference.engine.request import make_request
from graphfence.inference.engine.runner import Runner
from graphfence.inference.kernels import reference
from graphfence.parallel.group import Group

OURS = "graphfence"
PEERS = ("inductor", "transformers", *MODES, "nccl")

# Takes prompts and a number of new tokens, and returns when they are on the host.
Generate = Callable[[list[list[int]], int], object]


@dataclass(frozen=True, slots=True)
class Setup:
    checkpoint: Checkpoint
    options: Options
    ranks: int = 1
    # Above 1: only the first of this many shards runs, with its collectives left out.
    shard_of: int = 1
    # The keywords of `LLM.generate` that choose tokens.
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})


def contender(name: str, setup: Setup) -> AbstractContextManager[Generate]:
    """Refuses now what cannot run. Loading waits until the result is entered."""
    if name not in (OURS, *PEERS):
        raise InputError(f"there is no peer {name!r}: use any of {', '.join(PEERS)}")
    if name in ("inductor", "transformers") and setup.ranks > 1:
        raise InputError(f"the {name} peer runs on one rank: leave out --ranks, or the peer")
    if name == "transformers":
        if setup.shard_of > 1:
            raise InputError("transformers cannot run one shard: leave out --shard-of, or the peer")
        return _transformers(setup)
    options = setup.options
    mode = name if name in MODES else options.mode
    collectives = name if name == "nccl" else options.collectives
    setup = replace(
        setup, options=resolve_options(mode, options.device, options.dtype, collectives)
    )
    if name == "inductor" or setup.shard_of > 1:
        return _runner(setup, baseline=name == "inductor")
    return _llm(setup)


@contextmanager
def _llm(setup: Setup) -> Iterator[Generate]:
    options = setup.options
    with LLM(
        setup.checkpoint.name,
        setup.ranks,
        mode=options.mode,
        device=options.device,
        dtype=options.dtype,
        collectives=options.collectives,
    ) as llm:
        yield lambda prompts, count: llm.generate(
            prompts, max_new_tokens=count, ignore_eos=True, **setup.sampling
        )


@contextmanager
def _runner(setup: Setup, baseline: bool) -> Iterator[Generate]:
    place = replace(alone(setup.options), group=Group(0, setup.shard_of))
    decoder = load_decoder(find_weights(setup.checkpoint), setup.options, place)
    if baseline:
        decoder.ops = reference
        mode = GpuBaseline if place.device.type == "cuda" else CpuBaseline
        runner = Runner(decoder, mode(place.device))
    else:
        runner = make_runner(decoder, setup.options.mode)

    def generate(prompts: list[list[int]], count: int) -> object:
        request = make_request(
            setup.checkpoint, None, prompts, max_new_tokens=count, ignore_eos=True, **setup.sampling
        )
        return list(loop.generate(runner, request))

    with closing(runner):
        yield generate


@contextmanager
def _transformers(setup: Setup) -> Iterator[Generate]:
    """On a GPU with its static cache, which it compiles. On a CPU as it comes."""
    options = setup.options
    find_weights(setup.checkpoint)
    model = transformers_model(setup.checkpoint, options.device, options.torch_dtype)
    model.generation_config.eos_token_id = None
    draws = setup.sampling["temperature"] != 0
    settings = {"do_sample": draws, **(setup.sampling if draws else {})}
    if options.device == "cuda":
        settings["cache_implementation"] = "static"

    def generate(prompts: list[list[int]], count: int) -> object:
        tokens = torch.tensor(prompts, device=options.device)
        mask = torch.ones_like(tokens)
        return model.generate(
            tokens, attention_mask=mask, max_new_tokens=count, **settings
        ).tolist()

    try:
        yield generate
    finally:
        torch.compiler.reset()
