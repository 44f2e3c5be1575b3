"""Our decoder as the subject of a trial: three prompts, then teacher-forced decode steps."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.inference.engine.build import make_runner
from graphfence.inference.engine.runner import Runner
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.parallel.plan import Shard
from graphfence.parity.compare import Observation
from graphfence.parity.probes import Keep
from graphfence.parity.trial import Step, calls_of

_PREFILLS, _DECODES = calls_of("prefill", replays=1), calls_of("decode", replays=3)
CALLS = _PREFILLS + _DECODES
_CHOICE = "the chosen token's logit"
_PROMPT_TOKENS = 24


def sequences(spec: Spec) -> list[list[int]]:
    """For each call, all the tokens that the model has then taken in."""
    length = max(1, min(_PROMPT_TOKENS, spec.context - len(_DECODES)))
    shape = (len(_PREFILLS), length + len(_DECODES))
    texts = torch.randint(spec.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    prompts = [text[:length] for text in texts.tolist()]
    return prompts + [texts[-1, : length + step + 1].tolist() for step in range(len(_DECODES))]


def part_of(whole: Observation, shard: Shard) -> Observation:
    """What the rank with `shard` should see of what one rank saw."""

    def part(name: str, value: Tensor) -> Tensor:
        if name == "logits":
            return value[:, shard.vocabulary.start : shard.vocabulary.stop]
        return value[:, shard.kv.start : shard.kv.stop] if name.startswith("cache") else value

    return {name: part(name, value) for name, value in whole.items()}


@dataclass(frozen=True, slots=True)
class DecoderSubject:
    """With the whole `expected_logits` of each call, the token chosen is judged by them.

    Rounding may pick another of two nearly equal tokens, so tokens themselves are not compared.
    """

    decoder: Decoder
    expected_logits: Sequence[Tensor] | None = None
    calls = CALLS

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    @contextmanager
    def tap(self, keep: Keep) -> Iterator[None]:
        def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, {**kwargs, "trace": []}

        def hand_over(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
            for index, hidden in enumerate(kwargs["trace"]):
                keep(f"layers.{index - 1}" if index else "embedding", hidden)

        with (
            self.decoder.register_forward_pre_hook(ask, with_kwargs=True),
            self.decoder.register_forward_hook(hand_over, with_kwargs=True),
        ):
            yield

    @contextmanager
    def start(self, mode: str) -> Iterator[Step]:
        texts = sequences(self.decoder.spec)
        with closing(make_runner(self.decoder, mode)) as runner:
            runner.begin(texts[:1], len(_DECODES))
            yield partial(self._step, runner, texts)

    def _step(self, runner: Runner, texts: Sequence[list[int]], call: int) -> Observation:
        state, text = runner.state, texts[call]
        if CALLS[call].step == "prefill":
            logits = runner.prefill([text])
        else:
            state.tokens.fill_(text[-1])
            logits = runner.decode()
        seen = {"positions": state.positions}
        for layer, (keys, values) in enumerate(
            zip(state.cache.keys, state.cache.values, strict=True)
        ):
            seen[f"cache.keys.{layer}"] = keys[:, :, : len(text)]
            seen[f"cache.values.{layer}"] = values[:, :, : len(text)]
        whole = self.expected_logits[call] if self.expected_logits else logits
        chosen = whole.gather(1, state.tokens.clamp(0, whole.shape[1] - 1))
        # Above the row's mean, so that the figure is never near zero.
        return {**seen, "logits": logits, _CHOICE: chosen - whole.mean(1, keepdim=True)}
