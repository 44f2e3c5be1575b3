"""`graphfence.LLM`."""

import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self, Unpack, overload

import torch
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.tokenizer import open_tokenizer
from graphfence.inference.engine.generation import Generation, Output
from graphfence.inference.engine.settings import (
    Prompt,
    Settings,
    encode_prompt,
    make_request,
    note_unapplied,
)
from graphfence.inference.engine.start import resolve_ranks, start_engine
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.request import Request


class LLM:
    """A model on one or more ranks.

    From a plain script, `ranks` above 1 starts worker processes. Under torchrun every rank makes
    its own `LLM` and the same calls on it.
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
        cache_tokens: int | None = None,
    ) -> None:
        self._checkpoint = checkpoint = open_checkpoint(
            os.fspath(model), adapter=adapter, revision=revision
        )
        options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype, cache_tokens)
        ranks = resolve_ranks(checkpoint, ranks)
        self._tokenizer = open_tokenizer(checkpoint)
        note_unapplied(checkpoint)
        self._engine = start_engine(checkpoint, options, ranks)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @overload
    def generate(self, prompts: Prompt, **settings: Unpack[Settings]) -> Output: ...  # type: ignore[overload-overlap]

    @overload
    def generate(self, prompts: Sequence[Prompt], **settings: Unpack[Settings]) -> list[Output]: ...

    def generate(self, prompts: Any, **settings: Unpack[Settings]) -> Output | list[Output]:
        """Continues a prompt, which is text or token ids, or a list of prompts as one batch."""
        batch, single = _as_batch(prompts)
        requests = [
            make_request(self._checkpoint, self._tokenizer, prompt, settings, index)
            for index, prompt in enumerate(batch)
        ]
        results = [generation.output() for generation in self._run(requests)]
        return results[0] if single else results

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The text of `generate(prompt)` piece by piece, with no character cut in two."""
        batch, single = _as_batch(prompt)
        if not single:
            raise InputError("stream takes one prompt: use generate for a batch")
        if self._tokenizer is None:
            raise InputError("this checkpoint has no tokenizer, so there is no text to stream")
        request = make_request(self._checkpoint, self._tokenizer, batch[0], settings)
        return self._pieces(self._begin(request))

    @overload
    def logits(self, prompts: Prompt, *, chat: bool = False) -> Tensor: ...  # type: ignore[overload-overlap]

    @overload
    def logits(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[Tensor]: ...

    def logits(self, prompts: Any, *, chat: bool = False) -> Tensor | list[Tensor]:
        """float32 [tokens, vocabulary] on the CPU: the logits after each token of a prompt."""
        batch, single = _as_batch(prompts)
        encoded = [encode_prompt(self._checkpoint, self._tokenizer, p, chat=chat) for p in batch]
        requests = [Request(prompt, 0, keeps_logits=True) for prompt in encoded]
        results = [torch.cat(generation.logits) for generation in self._run(requests)]
        return results[0] if single else results

    def close(self) -> None:
        """Releases graphs, then the process group or the workers. It may be called again."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, request: Request) -> Generation:
        return Generation(request, self._tokenizer, self._checkpoint.spec.vocabulary)

    def _run(self, requests: list[Request]) -> list[Generation]:
        generations = list(map(self._begin, requests))
        try:
            for generation in generations:
                self._engine.submit(generation)
            self._engine.run_until(lambda: all(each.done for each in generations))
        finally:
            for generation in generations:
                self._engine.cancel(generation)
        for generation in generations:
            if generation.error is not None:
                raise generation.error
        return generations

    def _pieces(self, generation: Generation) -> Iterator[str]:
        shown = 0

        def ready() -> bool:
            return generation.done or len(generation.text) > shown

        try:
            self._engine.submit(generation)
            while not generation.done or len(generation.text) > shown:
                self._engine.run_until(ready)
                if piece := generation.text[shown:]:
                    shown += len(piece)
                    yield piece
        finally:
            self._engine.cancel(generation)
        if generation.error is not None:
            raise generation.error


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
