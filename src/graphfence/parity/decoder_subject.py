"""Adapts our decoder to `Trial`: three prefills, followed by teacher-forced decode steps."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.inference.runtime.build import make_runner
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.request import Request
from graphfence.inference.scheduling.scheduler import Scheduler
from graphfence.parity.compare import Observation
from graphfence.parity.probes import Keep
from graphfence.parity.trial import Step, calls_of

_PREFILLS, _DECODES = calls_of("prefill", replays=1), calls_of("decode", replays=3)
CALLS = _PREFILLS + _DECODES
_CHOICE = "the chosen token's logit"
_PROMPT_TOKENS = 24
_PAGES = 8


def sequences(spec: Spec) -> list[list[int]]:
    """Returns, for each call, all the tokens that the model has seen by its end."""
    length = max(1, min(_PROMPT_TOKENS, spec.context - len(_DECODES)))
    if length <= spec.rope_switch < length + len(_DECODES):
        # The decodes would be a prefill where longrope switches, so they stay short of that.
        length = max(1, spec.rope_switch - len(_DECODES))
    shape = (len(_PREFILLS), length + len(_DECODES))
    texts = torch.randint(spec.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    prompts = [text[:length] for text in texts.tolist()]
    return prompts + [texts[-1, : length + step + 1].tolist() for step in range(len(_DECODES))]


def part_of(whole: Observation, decoder: Decoder) -> Observation:
    """What the rank with this `decoder` should see of what a single rank saw."""
    held = {"logits": decoder.shard.vocabulary}
    for layer, state in enumerate(decoder.spec.states(decoder.shard, decoder.dtype)):
        held |= {f"cache.{name}.{layer}": each.heads for name, each in state.items()}
    return {
        name: value[:, held[name].start : held[name].stop] if name in held else value
        for name, value in whole.items()
    }


@dataclass(frozen=True, slots=True)
class DecoderSubject:
    """Given each call's full `expected_logits`, the chosen token is judged by its logit there.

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
        # What follows the prompt in a batch is padding.
        length = len(sequences(self.decoder.spec)[0])

        def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, {**kwargs, "trace": []}

        def hand_over(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
            for index, hidden in enumerate(kwargs["trace"]):
                keep(f"layers.{index - 1}" if index else "embedding", hidden[:length])

        with (
            self.decoder.register_forward_pre_hook(ask, with_kwargs=True),
            self.decoder.register_forward_hook(hand_over, with_kwargs=True),
        ):
            yield

    @contextmanager
    def start(self, mode: str) -> Iterator[Step]:
        texts = sequences(self.decoder.spec)
        with closing(make_runner(self.decoder, mode, keeps_logits=True)) as runner:
            runner.grow(_PAGES)
            per_state = runner.cache.layout.pages_per_state
            scheduler: Scheduler[int] = Scheduler(PAGE_TOKENS, _PAGES, pages_per_state=per_state)
            yield partial(self._step, runner, scheduler, texts)

    def _step(
        self, runner: Runner, scheduler: Scheduler[int], texts: Sequence[list[int]], call: int
    ) -> Observation:
        slots, text = runner.slots, texts[call]
        if CALLS[call].step == "prefill":
            scheduler.remove(call - 1)
            scheduler.add(call, Request(tuple(text), len(CALLS)))
        else:
            slots.last_tokens.fill_(text[-1])
        step = scheduler.plan()
        assert step is not None
        runner.launch(step.plan)
        [running], decoder, logits = step.choosing, self.decoder, runner.logits
        assert logits is not None
        seen = {"positions": slots.last_positions[running.slot, None].long()}
        for layer, state in enumerate(decoder.spec.states(decoder.shard, decoder.dtype)):
            for name, spec in state.items():
                tensor = runner.cache.states[layer][name]
                if spec.paged:
                    rows = torch.cat([tensor[page] for page in running.pages], dim=1)
                    value = rows[:, : len(text)]
                else:
                    assert running.state is not None
                    value = tensor[running.state.entry].clone()
                seen[f"cache.{name}.{layer}"] = value[None]
        whole = self.expected_logits[call] if self.expected_logits else logits
        token = slots.last_tokens[running.slot, None, None].long()
        chosen = whole.gather(1, token.clamp(0, whole.shape[1] - 1))
        # Relative to the row's mean, so that the value is never near zero.
        return {**seen, "logits": logits, _CHOICE: chosen - whole.mean(1, keepdim=True)}
