"""Where the time of one batch went."""

import time
from collections.abc import Sequence

from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.model import Model


class Stopwatch:
    """Made when the engine has loaded, which `began` earlier. Compiling is a phase of its own."""

    def __init__(self, engine: Engine, began: float) -> None:
        self._engine = engine
        self._load_seconds = time.perf_counter() - began
        self._loaded = self._prefilled = self._now()
        self._tokens_then: list[int] = []

    def prefilled(self, generations: Sequence[Generation]) -> None:
        self._prefilled = self._now()
        self._tokens_then = [len(each.token_ids) for each in generations]

    def timings(self, model: Model, generations: Sequence[Generation]) -> dict[str, float | None]:
        """The rates are of what came after `prefilled`, over all sequences and ranks."""
        seconds, spec = self._now() - self._prefilled, model.checkpoint.spec
        decoded = {
            each: len(each.token_ids) - then
            for each, then in zip(generations, self._tokens_then, strict=True)
        }
        weights, dtype, read = self._engine.weights, model.options.torch_dtype, 0
        assert weights is not None
        for shard in spec.shards(model.ranks):
            read += weights.bytes_per_step(shard, dtype, len(decoded)) * max(decoded.values())
            states = [each for state in spec.states(shard, dtype) for each in state.values()]
            for each, count in decoded.items():
                midway = len(each.request.prompt) + len(each.token_ids) - count // 2
                read += sum(state.bytes_read(midway) for state in states) * count
        tokens = sum(decoded.values())
        counts = self._engine.statistics()
        # A step reads the target once, however many tokens it keeps.
        gigabytes = read / counts.tokens_per_step / 1e9
        return {
            "load_seconds": self._load_seconds,
            "compile_seconds": counts.compile_seconds,
            "prefill_seconds": self._prefilled - self._loaded,
            "decode_seconds": seconds if tokens else 0.0,
            "tokens_per_second": tokens / seconds if tokens else None,
            "gigabytes_per_second": gigabytes / seconds if tokens else None,
            "tokens_per_step": counts.tokens_per_step if tokens else None,
        }

    def _now(self) -> float:
        return time.perf_counter() - self._engine.statistics().compile_seconds
