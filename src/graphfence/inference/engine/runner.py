"""One rank's model, cache and mode. All ranks of a group make the same calls in the same order."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from graphfence.inference.engine import steps
from graphfence.inference.engine.modes import Eager
from graphfence.inference.engine.request import GREEDY, Sampling
from graphfence.inference.engine.state import State, States, capacity_for, power_of_two
from graphfence.inference.models.decoder import Decoder

# Of all sequences together. It bounds the memory of a prefill's activations.
CHUNK_TOKENS = 2048
MIN_CHUNK = 16

Prompts = Sequence[Sequence[int]]


def chunk_lengths(batch: int, tokens: int) -> list[int]:
    """Full chunks, then one of a few shorter lengths, which together cover `tokens`."""
    longest = CHUNK_TOKENS // batch
    full, rest = divmod(tokens, longest)
    step = max(MIN_CHUNK, power_of_two(rest) // 4)
    return [longest] * full + ([-(-rest // step) * step] if rest else [])


class Runner:
    """`begin`, `prefill`, then `decode` for each token. Nothing here waits for the device.

    Logits are this rank's part of the vocabulary, for the batch padded to a power of two, and are
    valid until the next call. After `prefill` and `decode`, `state.tokens` holds the tokens chosen;
    write others there to force them.
    """

    state: State

    def __init__(self, decoder: Decoder, mode: Eager) -> None:
        self.decoder, self.mode = decoder, mode
        self._states = States(decoder, self._forget)
        self._prefill = mode.compile(steps.prefill)
        self._decode = mode.compile(steps.decode)
        self._choose = mode.compile(steps.choose)
        self._chunks: list[int] = []
        self._sampling, self._decodes = GREEDY, False

    def begin(self, prompts: Prompts, new_tokens: int, sampling: Sampling = GREEDY) -> None:
        """Makes room for a batch like `prompts`, and sets how tokens are chosen."""
        batch, longest = power_of_two(len(prompts)), max(map(len, prompts))
        self._chunks, self._sampling = chunk_lengths(batch, longest), sampling
        self._decodes = new_tokens > 1
        capacity = capacity_for(max(sum(self._chunks), longest + new_tokens))
        self.state = state = self._states.get(batch, capacity)
        if missing := sorted(set(self._chunks) - state.chunks.keys()):
            for length in missing:
                state.chunks[length] = state.tokens.new_zeros((batch, length))
            self.mode.adopt(state)
        if sampling.draws:
            top_k = sampling.top_k or self.decoder.spec.vocabulary
            state.settings.copy_(torch.tensor([sampling.temperature, top_k, sampling.top_p]))
            state.seed.fill_(sampling.seed)

    def unsettled(self) -> bool:
        """Whether a call for the request just begun could still compile or capture."""
        return self.mode.calls_to_settle > 0 and not self.mode.settled >= self._calls().keys()

    def settle(self) -> None:
        """Compiles and captures now, by running each new shape on whatever the state holds."""
        for shape, call in self._calls().items():
            for _ in range(0 if shape in self.mode.settled else self.mode.calls_to_settle):
                self.state.positions.zero_()
                call()
            self.mode.settled.add(shape)

    def prefill(self, prompts: Prompts) -> Tensor:
        """The logits after each prompt's last token."""
        decoder, state = self.decoder, self.state
        batch = len(state.positions)
        ends = [len(prompt) - 1 for prompt in prompts] + [0] * (batch - len(prompts))
        end, rows = state.positions.new_tensor(ends), torch.arange(batch, device=decoder.device)
        last = state.settings.new_zeros((batch, decoder.spec.width))
        for start, hidden in self._hidden(prompts):
            if any(0 <= position - start < hidden.shape[1] for position in ends):
                found = hidden[rows, (end - start).clamp(0, hidden.shape[1] - 1)]
                last = torch.where((end >= start)[:, None], found, last)
        state.positions.copy_(end)
        logits = decoder.logits(last[:, None])[:, 0]
        steps.choose(decoder, logits, state, self._sampling.draws, self._sampling.cuts)
        return logits

    def decode(self) -> Tensor:
        """The logits after `state.tokens`."""
        return self.mode.run(self._decode_shape(), self._step)

    def all_logits(self, prompt: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary] on the CPU: after every token, and from all ranks."""
        parts = [
            self.decoder.gather(self.decoder.logits(part))[0].cpu()
            for start, hidden in self._hidden([prompt])
            for part in hidden[:, : len(prompt) - start].split(256, dim=1)
        ]
        return torch.cat(parts)

    def close(self) -> None:
        self.mode.release()

    def _hidden(self, prompts: Prompts) -> Iterator[tuple[int, Tensor]]:
        """Prefills chunk by chunk. Padding follows the prompts, so no real token attends to it."""
        state = self.state
        # A masked row still enters a product with weight 0, and an old one may hold infinity.
        if not self.decoder.ops.READS_ONLY_LIVE_ROWS:
            for tensor in (*state.cache.keys, *state.cache.values):
                tensor.zero_()
        padded = torch.zeros(
            (len(state.positions), sum(self._chunks)), dtype=torch.int64, device="cpu"
        )
        for row, prompt in enumerate(prompts):
            padded[row, : len(prompt)] = padded.new_tensor(prompt)
        start = 0
        for chunk in padded.to(self.decoder.device).split(self._chunks, dim=1):
            state.chunks[chunk.shape[1]].copy_(chunk)
            state.positions.fill_(start)
            yield start, self._run_chunk(chunk.shape[1])
            start += chunk.shape[1]

    def _run_chunk(self, length: int) -> Tensor:
        state = self.state
        return self.mode.run_prefill(
            (state, length), lambda: self._prefill(self.decoder, state.chunks[length], state)
        )

    def _step(self) -> Tensor:
        logits = self._decode(self.decoder, self.state)
        self._choose(self.decoder, logits, self.state, self._sampling.draws, self._sampling.cuts)
        return logits

    def _decode_shape(self) -> Hashable:
        return self.state, self._sampling.draws, self._sampling.cuts

    def _calls(self) -> dict[Hashable, Callable[[], Tensor]]:
        calls: dict[Hashable, Callable[[], Tensor]] = {
            (self.state, length): partial(self._run_chunk, length) for length in self._chunks
        }
        return {**calls, self._decode_shape(): self.decode} if self._decodes else calls

    def _forget(self) -> None:
        self.mode.forget()
        vars(self).pop("state", None)
