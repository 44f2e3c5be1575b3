"""OpenAI's `/v1/completions`: continuations of text or of token ids."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from graphfence.inference.server.choices import Choice, GenerationOptions, text_choices
from graphfence.inference.server.protocols.bodies import Many, read_body
from graphfence.inference.server.protocols.logprobs import TextLogprobs
from graphfence.inference.server.protocols.openai import (
    Alternatives,
    ChoicesBody,
    ChoicesTranslation,
)
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.events import ContentDelta, Finish, Logprobs, OutputEvent

MAX_PROMPTS = 2048


def _as_prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
    return prompt if several else [prompt]


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        Many[str | Many[int]],
        Field(min_length=1, max_length=MAX_PROMPTS),
        BeforeValidator(_as_prompts),
    ]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None


class Completions(ChoicesTranslation):
    path = "/v1/completions"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._body = body = read_body(CompletionBody, data)
        super().__init__(model, body, id_prefix="cmpl-", kind="text_completion")
        self.sequences = body.n * len(body.prompt)
        # The prompt of each choice that has yet to echo it.
        self._echoes: dict[int, str] = {}
        self._logprobs: list[TextLogprobs] = []
        self._begun: set[int] = set()

    def start(self, context: int) -> Sequence[Choice]:
        model, body = self._model, self._body
        options = GenerationOptions(
            settings=body.settings(logprobs=body.logprobs),
            max_tokens=body.max_tokens,
            n=body.n,
            cache_scope=body.cache_scope,
            prompt_logprobs=body.prompt_logprobs,
            keeps_special_tokens=not body.skip_special_tokens,
        )
        self._choices = text_choices(
            model,
            body.prompt,
            options,
            context,
            schema=body.response_schema(),
            scores_prompts=body.echo and body.logprobs is not None,
        )
        if body.echo:
            texts = [
                p if isinstance(p, str) else model.tokenizer.decode(p, True) for p in body.prompt
            ]
            self._echoes = {index: texts[index // body.n] for index in range(self.sequences)}
        if body.logprobs is not None:
            self._logprobs = [
                TextLogprobs(model, choice.generation, body.return_tokens_as_token_ids)
                for choice in self._choices
            ]
        return self._choices

    def _choice(self, index: int, events: list[OutputEvent]) -> dict[str, Any]:
        echo = self._echoes.pop(index, None)
        text, scored, reason = echo or "", [], None
        for event in events:
            match event:
                case ContentDelta():
                    text += event.text
                case Logprobs():
                    scored = event.tokens
                case Finish():
                    reason = event.reason
        logprobs = self._logprobs[index].columns(scored, echo) if self._logprobs else None
        choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        if index not in self._begun:
            self._begun.add(index)
            choice |= self._prompt_fields(index)
        return choice | self._token_fields(index)
