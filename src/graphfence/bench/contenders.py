"""What can be timed. Each contender is loaded alone, and generates for a batch of token ids."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from graphfence.bench.baseline import Baseline
from graphfence.bench.hugging_face import generate_continuously, transformers_model
from graphfence.distributed.group import Group
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.quantized.kv_cache import has_fp8_cache
from graphfence.inference.checkpoints.weights import Weights, find_weights
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.settings import make_request
from graphfence.inference.engine.start import start_engine
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.loaded import LoadedModel
from graphfence.inference.runtime.options import MODES, Options, resolve_options
from graphfence.inference.text.tokenizer import open_tokenizer
from graphfence.inference.workers.commands import Grow
from graphfence.inference.workers.local import Local

log = logging.getLogger(__name__)
OURS = "graphfence"
_INDUCTORS = ("inductor", "inductor-int8")
PEERS = (*_INDUCTORS, "transformers", *MODES, "nccl", "plain", "wide")

# Takes prompts and each one's number of new tokens, and returns when they are on the host.
Generate = Callable[[list[list[int]], list[int]], object]


@dataclass(frozen=True, slots=True)
class Setup:
    checkpoint: Checkpoint
    options: Options
    ranks: int = 1
    # Above 1: only the first of this many shards runs, with its collectives left out.
    shard_of: int = 1
    # The keywords of `LLM.generate` that choose tokens.
    sampling: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    # The batch size and the final sequence length, if they are the same in every call.
    rectangle: tuple[int, int] | None = None


def in_turn(setup: Setup, peers: Sequence[str]) -> Iterator[tuple[str, Generate]]:
    """Validates all contenders, then loads one at a time. Drop each before taking the next."""
    if setup.ranks > 1 and setup.shard_of > 1:
        raise InputError("--shard-of times one rank alone: leave out either it or --ranks")
    if setup.options.draft is not None and setup.shard_of > 1:
        raise InputError("one shard alone cannot check a draft: leave out --draft or --shard-of")
    make_request(setup.checkpoint, None, [0], {"max_new_tokens": 1, **setup.sampling})
    setup.checkpoint.spec.shards(setup.ranks * setup.shard_of)
    waiting = {name: _contender(name, setup) for name in (OURS, *peers)}

    def loaded() -> Iterator[tuple[str, Generate]]:
        for name in list(waiting):
            log.info("timing %s", name)
            with waiting.pop(name) as generate:
                yield name, generate
            del generate
            gc.collect()
            torch.cuda.empty_cache()

    return loaded()


def _contender(name: str, setup: Setup) -> AbstractContextManager[Generate]:
    """Returns a context manager that loads the contender when it is entered."""
    if name not in (OURS, *PEERS):
        raise InputError(f"there is no peer {name!r}: use any of {', '.join(PEERS)}")
    if name in (*_INDUCTORS, "transformers") and setup.ranks > 1:
        raise InputError(f"the {name} peer runs on one rank: leave out --ranks, or the peer")
    if name == "transformers":
        if setup.shard_of > 1:
            raise InputError("transformers cannot run one shard: leave out --shard-of, or the peer")
        return _transformers(setup)
    if name in _INDUCTORS and setup.rectangle is None:
        raise InputError(f"the {name} peer has static shapes: leave out --requests, or the peer")
    if name in _INDUCTORS and setup.checkpoint.spec.experts is not None:
        raise InputError(f"the {name} peer has no experts: leave it out")
    if name in _INDUCTORS and has_fp8_cache(setup.checkpoint.spec):
        raise InputError(f"the {name} peer has no fp8 cache: leave it out")
    if name == "wide":
        stated = setup.checkpoint.quantization
        if stated is None or stated.repack is None:
            raise InputError("the wide peer is a run without --weights: add that, or leave it out")
        setup = replace(setup, checkpoint=replace(setup.checkpoint, quantization=None))
    options = setup.options
    mode = name if name in MODES else options.mode
    collectives = name if name == "nccl" else options.collectives
    options = resolve_options(**{**asdict(options), "mode": mode, "collectives": collectives})
    if name in (*_INDUCTORS, "plain"):
        options = replace(options, exact=False, draft=None, draft_tokens=None)
    return _ours(replace(setup, options=options), name)


@contextmanager
def _ours(setup: Setup, name: str) -> Iterator[Generate]:
    checkpoint, tokenizer = setup.checkpoint, open_tokenizer(setup.checkpoint)

    def generate(prompts: list[list[int]], counts: list[int]) -> object:
        generations = []
        for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            settings = {"max_new_tokens": count, "ignore_eos": True, **setup.sampling}
            request = make_request(checkpoint, tokenizer, prompt, settings, index)
            generations.append(Generation(request, tokenizer, checkpoint.spec.vocabulary))
            engine.submit(generations[-1])
        engine.run_until(lambda: not engine.busy)
        for generation in generations:
            if generation.error is not None:
                raise generation.error
        return generations

    with closing(_engine(setup, name)) as engine:
        yield generate


def weights_of(name: str, weights: Weights) -> Weights:
    """The weights in the format in which the contender `name` holds them."""
    if name in (*_INDUCTORS, "transformers", "wide"):
        return replace(weights, quantized={}, repack="int8" if name == "inductor-int8" else None)
    return weights


def weight_bytes(setup: Setup, weights: Weights, batch: int) -> int:
    """The bytes of weights that one decode step reads on the largest shard."""
    group = Group(0, setup.ranks * setup.shard_of)
    dtype = setup.options.torch_dtype
    if weights.repack != "lossless":
        return weights.bytes_per_step(weights.spec.shards(group.size)[0], dtype, batch)
    # Only the values tell which matrices stay wide, and how much room the outliers take.
    decoder = load_decoder(weights, setup.options, replace(alone(setup.options), group=group))
    matrices = weights.spec.matrices(decoder.shard)
    return round(
        sum(
            tensor.nbytes * matrices[name].share_read(batch)
            for name, matrix in decoder.named_modules()
            if isinstance(matrix, Linear)
            for tensor in matrix.operands[0]
        )
    )


def _engine(setup: Setup, name: str) -> Engine:
    options, baseline = setup.options, name in _INDUCTORS
    if setup.shard_of == 1 and not baseline:
        return start_engine(setup.checkpoint, options, setup.ranks)
    place = replace(alone(options), group=Group(0, setup.shard_of))
    weights = weights_of(name, find_weights(setup.checkpoint))
    decoder = load_decoder(weights, options, place)
    if not baseline or setup.rectangle is None:
        model = LoadedModel(weights, [decoder], lambda: make_runner(decoder, options.mode))
        return Engine(Local(model, place), options)
    batch, longest = setup.rectangle
    local = Local(LoadedModel(weights, [decoder], lambda: Baseline(decoder, longest)), place)
    return Engine(local, options, local.run(Grow(batch * (longest // PAGE_TOKENS + 2))))


@contextmanager
def _transformers(setup: Setup) -> Iterator[Generate]:
    """Runs transformers: with its compiled static cache on a GPU, and its defaults on a CPU."""
    options = setup.options
    find_weights(setup.checkpoint)
    model = transformers_model(setup.checkpoint, options.device, options.torch_dtype)
    model.generation_config.eos_token_id = None
    draws = setup.sampling["temperature"] != 0
    settings = {"do_sample": draws, **(setup.sampling if draws else {})}
    if setup.rectangle is None:
        with generate_continuously(model, settings) as continuously:
            yield continuously
        return
    if options.device == "cuda":
        settings["cache_implementation"] = "static"

    def generate(prompts: list[list[int]], counts: list[int]) -> object:
        tokens = torch.tensor(prompts, device=options.device)
        mask = torch.ones_like(tokens)
        return model.generate(
            tokens, attention_mask=mask, max_new_tokens=counts[0], **settings
        ).tolist()

    try:
        yield generate
    finally:
        torch.compiler.reset()
