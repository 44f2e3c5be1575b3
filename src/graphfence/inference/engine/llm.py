"""`graphfence.LLM`."""

import os
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor

from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.tokenizer import open_tokenizer, whole_characters
from graphfence.inference.engine import loop
from graphfence.inference.engine.local import Item, Task
from graphfence.inference.engine.options import resolve_options
from graphfence.inference.engine.request import (
    Prompt,
    Request,
    encode_prompts,
    make_request,
    note_unapplied,
)
from graphfence.inference.engine.results import Output, outputs
from graphfence.inference.engine.start import resolve_ranks, start_engine


class Settings(TypedDict, total=False):
    """What is left out, or None, comes from the checkpoint's generation config."""

    chat: bool
    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    ignore_eos: bool


class LLM:
    """A model on one or more ranks.

    From a plain script, `ranks` above 1 starts worker processes. Under torchrun every rank makes
    its own `LLM` and the same calls on it. It serves one request at a time: threads take turns,
    and a new request ends a stream that is still open.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        ranks: int | None = None,
        *,
        mode: str | None = None,
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        collectives: str = "auto",
        adapter: str | os.PathLike[str] | None = None,
        revision: str | None = None,
    ) -> None:
        self._checkpoint = checkpoint = open_checkpoint(
            os.fspath(model), adapter=adapter, revision=revision
        )
        options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype)
        ranks = resolve_ranks(checkpoint, ranks)
        self._tokenizer = open_tokenizer(checkpoint)
        note_unapplied(checkpoint)
        self._engine = start_engine(checkpoint, options, ranks)
        self._finalizer = weakref.finalize(self, self._engine.close)
        self._turn = threading.RLock()
        self._running: Generator[Any, None, None] | None = None

    @overload
    def generate(self, prompts: Prompt, **settings: Unpack[Settings]) -> Output: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[Prompt], **settings: Unpack[Settings]) -> list[Output]: ...

    def generate(self, prompts: Any, **settings: Unpack[Settings]) -> Output | list[Output]:
        """Continues a prompt, which is text or token ids, or a list of prompts as one batch."""
        batch, single = _as_batch(prompts)
        request = make_request(self._checkpoint, self._tokenizer, batch, **settings)
        with self._turn:
            steps = list(self._start(loop.generate, request))
        results = outputs(request, steps, self._tokenizer)
        return results[0] if single else results

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The text of `generate(prompt)` piece by piece, with no character cut in two."""
        batch, single = _as_batch(prompt)
        if not single:
            raise InputError("stream takes one prompt: use generate for a batch")
        if self._tokenizer is None:
            raise InputError("this checkpoint has no tokenizer, so there is no text to stream")
        request = make_request(self._checkpoint, self._tokenizer, batch, **settings)
        return whole_characters(self._tokenizer, self._tokens(request))

    @overload
    def logits(self, prompts: Prompt, *, chat: bool = False) -> Tensor: ...  # type: ignore[overload-overlap]

    @overload
    def logits(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[Tensor]: ...

    def logits(self, prompts: Any, *, chat: bool = False) -> Tensor | list[Tensor]:
        """float32 [tokens, vocabulary] on the CPU: the logits after each token of a prompt."""
        batch, single = _as_batch(prompts)
        encoded = encode_prompts(self._checkpoint, self._tokenizer, batch, chat, room=0)
        with self._turn:
            results = list(self._start(loop.logits, Request(encoded, limits=())))
        return results[0] if single else results

    def close(self) -> None:
        """Releases graphs, then the process group or the workers. It may be called again."""
        with self._turn:
            try:
                self._end_running()
            finally:
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, task: Task[Item], request: Request) -> Generator[Item, None, None]:
        if not self._finalizer.alive:
            raise InputError("this LLM is closed: make a new one")
        self._end_running()
        self._running = items = self._engine.run(task, request)
        return items

    def _end_running(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def _tokens(self, request: Request) -> Iterator[int]:
        # An abandoned stream is not closed here, where the garbage collector would choose the
        # moment, but by the next request.
        with self._turn:
            steps = self._start(loop.generate, request)
        while True:
            with self._turn:
                if self._running is not steps:
                    raise GraphfenceError("this stream was ended by a later request or by close")
                step = next(steps, None)
            if step is None or step.tokens[0] is None:
                return
            yield step.tokens[0]


def _as_batch(prompts: Any) -> tuple[Sequence[Any], bool]:
    """The prompts, and whether a single one was given."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts], True
    if not isinstance(prompts, list | tuple | range):
        raise InputError(f"a prompt is text or a list of token ids, not {type(prompts).__name__}")
    # A tensor with no dimension is a token, though it has `__len__`.
    if prompts and hasattr(prompts[0], "__len__") and getattr(prompts[0], "ndim", None) != 0:
        return prompts, False
    return [prompts], True
