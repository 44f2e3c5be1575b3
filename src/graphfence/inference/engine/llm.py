"""`graphfence.LLM`."""

import logging
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, Unpack, overload

import torch
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.engine.generation import Generation, Output
from graphfence.inference.engine.model import RequestBuilder, open_model
from graphfence.inference.engine.progress_bar import progress_bar
from graphfence.inference.engine.running import (
    as_they_end,
    fail_incomplete_json,
    first_failure,
    pieces,
)
from graphfence.inference.engine.scoring import Completion, scoring_requests
from graphfence.inference.engine.settings import Settings
from graphfence.inference.engine.training import Training
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.prompts import Prompt, encode_prompt, is_conversation

log = logging.getLogger(__name__)


class LLM:
    """A model on one or more ranks.

    From a plain script, `ranks` above 1 starts worker processes. Under torchrun every rank makes
    its own `LLM` and the same calls on it. Calls and streams run side by side, from any threads.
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
        weights: str | None = None,
        activations: str = "auto",
        kv_cache_dtype: str = "auto",
        max_model_len: int | None = None,
        exact: bool = False,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int | None = None,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        self._model = open_model(
            model,
            ranks,
            mode=mode,
            device=device,
            dtype=dtype,
            collectives=collectives,
            adapter=adapter,
            revision=revision,
            cache_tokens=cache_tokens,
            weights=weights,
            activations=activations,
            kv_cache_dtype=kv_cache_dtype,
            max_model_len=max_model_len,
            exact=exact,
            draft=draft,
            draft_tokens=draft_tokens,
            generation_config=generation_config,
        )
        self._engine = self._model.start()
        self._training = Training(self._engine)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @overload
    def generate(self, prompts: Prompt, **common: Unpack[Settings]) -> Output: ...  # type: ignore[overload-overlap]

    @overload
    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        settings: Sequence[Settings] | None = None,
        **common: Unpack[Settings],
    ) -> list[Output]: ...

    def generate(
        self,
        prompts: Any,
        *,
        settings: Sequence[Settings] | None = None,
        **common: Unpack[Settings],
    ) -> Output | list[Output]:
        """Continues a prompt, which is text, messages or token ids, or each of a list of them.

        `settings` has a dict for each prompt, which overrides the `common` ones. If a prompt fails
        as it runs, the others end first, and the error's `outputs` has theirs.
        """
        batch, single = _as_batch(prompts)
        generations = self._run(RequestBuilder(self._model, common).requests(batch, settings))
        own = settings or [{}] * len(batch)
        _report_default_limit(
            [
                generation
                for generation, each in zip(generations, own, strict=True)
                if not _sets_limit(common) and not _sets_limit(each or {})
            ]
        )
        _raise_first_failure(generations)
        outputs = [each.output() for each in generations]
        return outputs[0] if single else outputs

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """The text of `generate(prompt)` piece by piece, with no character cut in two."""
        batch, single = _as_batch(prompt)
        if not single:
            raise InputError("stream takes one prompt: use generate for a batch")
        if self._model.tokenizer is None:
            raise InputError("this checkpoint has no tokenizer, so there is no text to stream")
        generation = self._model.begin(RequestBuilder(self._model, settings).request(batch[0]))
        return self._pieces(generation, has_own_limit=_sets_limit(settings))

    @overload
    def logits(self, prompts: Prompt, *, chat: bool = False) -> Tensor: ...  # type: ignore[overload-overlap]

    @overload
    def logits(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[Tensor]: ...

    def logits(self, prompts: Any, *, chat: bool = False) -> Tensor | list[Tensor]:
        """float32 [tokens, vocabulary] on the CPU: the logits after each token of a prompt."""
        batch, single = _as_batch(prompts)
        checkpoint, tokenizer = self._model.checkpoint, self._model.tokenizer
        encoded = [encode_prompt(checkpoint, tokenizer, prompt, chat=chat) for prompt in batch]
        generations = self._run([Request(tokens, 0, keeps_logits=True) for tokens in encoded])
        _raise_first_failure(generations)
        results = []
        for generation in generations:
            results.append(torch.cat(generation.logits))
            generation.logits.clear()
        return results[0] if single else results

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        prompts: Prompt,
        completions: Completion,
        temperature: float = 1.0,
        *,
        chat: bool = False,
    ) -> list[float]: ...

    @overload
    def score(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        temperature: float = 1.0,
        *,
        chat: bool = False,
    ) -> list[list[float]]: ...

    def score(
        self, prompts: Any, completions: Any, temperature: float = 1.0, *, chat: bool = False
    ) -> list[float] | list[list[float]]:
        """The log-probability of each token of a completion that follows its prompt.

        A completion is token ids, or text that is tokenized apart from its prompt. For a list of
        prompts, give a list of as many completions.
        """
        batch, single = _as_batch(prompts)
        requests = scoring_requests(
            self._model,
            batch,
            [completions] if single else completions,
            temperature=temperature,
            chat=chat,
        )
        generations = self._run(requests)
        _raise_first_failure(generations)
        results = [each.prompt_logprobs for each in generations]
        return results[0] if single else results

    def update_weights(self, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        """Writes a trainer's tensors, such as its `state_dict()`, over all the model's weights.

        Running requests finish first. A mapping is checked whole before anything is written. If an
        iterable fails part-way, the model refuses to run until an update succeeds.
        """
        self._training.update_weights(tensors)

    def sleep(self) -> None:
        """Lets running requests finish, frees the cache, and moves the weights off the GPU."""
        self._training.sleep()

    def wake(self) -> None:
        """Takes the device back after `sleep`. The model gives the same answers as before."""
        self._training.wake()

    def close(self) -> None:
        """Releases graphs, then the process group or the workers. It may be called again."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: Sequence[Request]) -> list[Generation]:
        generations: list[Generation] = []

        def begun() -> Iterator[Generation]:
            for request in requests:
                generations.append(self._model.begin(request))
                yield generations[-1]

        with (
            progress_bar(len(requests)) as advance,
            closing(as_they_end(self._engine, begun())) as ended,
        ):
            for generation in ended:
                if not isinstance(generation.error, InputError | None):
                    raise generation.error
                advance(1)
        return generations

    def _pieces(self, generation: Generation, has_own_limit: bool) -> Iterator[str]:
        # This is a method so that the stream keeps its LLM alive. An unread stream runs nothing.
        self._engine.submit(generation)
        yield from pieces(self._engine, generation)
        if not has_own_limit:
            _report_default_limit([generation])
            _raise_first_failure([generation])


def _sets_limit(settings: Mapping[str, Any]) -> bool:
    return settings.get("max_new_tokens") is not None


def _report_default_limit(generations: Sequence[Generation]) -> None:
    """A caller who set no limit does not expect one, so cut JSON fails, and cut text is noted."""
    for generation in generations:
        fail_incomplete_json(generation, limit_name="max_new_tokens")
    if cut := [each for each in generations if each.finish_reason == "length" and not each.error]:
        log.warning(
            "%d of the answers were cut short by the default token limit: set max_new_tokens",
            len(cut),
        )


def _raise_first_failure(generations: Sequence[Generation]) -> None:
    if (error := first_failure(generations)) is not None:
        raise error


def _as_batch(prompts: Any) -> tuple[Sequence[Any], bool]:
    """The prompts, and whether a single one was given."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping) or is_conversation(prompts):
        return [prompts], True
    if not isinstance(prompts, list | tuple | range):
        raise InputError(
            f"a prompt is text or a list of token ids or of messages, not {type(prompts).__name__}"
        )
    # A tensor with no dimension is a token, though it has `__len__`.
    if prompts and hasattr(prompts[0], "__len__") and getattr(prompts[0], "ndim", None) != 0:
        return prompts, False
    return [prompts], True
