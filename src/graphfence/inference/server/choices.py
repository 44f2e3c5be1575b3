"""The path that every protocol shares: a request goes in, and each choice gives `OutputEvent`s.

`chat_choices` and `text_choices` tokenize and compile grammars, so they run off the event loop.
They raise `ChatError` or `ApiError`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from graphfence.errors import InputError
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.settings import check_settings, check_stop_tokens
from graphfence.inference.scheduling.request import Request
from graphfence.inference.server.errors import CONTEXT_EXCEEDED, ApiError, blaming, refusal
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.chat import ChatError, ChatRequest, ResponseSchema, faults_of
from graphfence.inference.text.events import (
    AnswerParser,
    CallEnd,
    ContentDelta,
    Finish,
    Logprobs,
    OutputEvent,
    ScoredToken,
    Usage,
    merged,
)
from graphfence.inference.text.formats.base import ChatFormat
from graphfence.inference.text.prompts import check_prompt_tokens, encode_prompt
from graphfence.inference.text.schemas import schema_grammar
from graphfence.inference.text.tokenizer import PromptTooLongError

# The most prompt tokens over all choices of a request. Each log-probability counts as one more.
MAX_REQUEST_TOKENS = 2**24


@dataclass(frozen=True, slots=True)
class GenerationOptions:
    """How the answers to a request are generated."""

    # Settings as `LLM` names them, such as `temperature`, `stop` or `logprobs`. None is unset.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # None takes the checkpoint's limit, or what the context leaves.
    max_tokens: int | None = None
    # Whether `max_tokens` is lowered to what the context leaves. If not, more is refused.
    may_stop_at_context: bool = False
    n: int = 1
    cache_scope: str = ""
    # If set, the prompt is scored, and each of its tokens comes with this many alternatives.
    prompt_logprobs: int | None = None
    keeps_special_tokens: bool = False
    # What the protocol calls the limit and the conversation, for error messages.
    max_tokens_field: str = "max_tokens"
    messages_field: str = "messages"


class Choice:
    """One of a request's answers. The engine's thread writes its generation while this reads it."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.finished = False
        self.tokens_taken = 0
        # How much has been taken of the events, or of the text if the answer is not split.
        self._taken = 0
        self._calls_are_complete: list[bool] = []

    @property
    def usage(self) -> Usage:
        """The usage up to the events that have been taken."""
        generation = self.generation
        return Usage(
            prompt_tokens=len(generation.request.prompt),
            cached_tokens=generation.cached_tokens,
            output_tokens=self.tokens_taken,
            reasoning_tokens=min(generation.reasoning_tokens, self.tokens_taken),
        )

    def take(self) -> list[OutputEvent] | None:
        """The events since the last call. None before the first token, and after `Finish`."""
        generation = self.generation
        # The engine's thread writes the tokens, then the events, then `done`. Reading them in the
        # opposite order means that a finished answer is never missing its end.
        done = generation.done
        new = (generation.events if generation.is_split else generation.text)[self._taken :]
        count = len(generation.token_ids)
        if self.finished or generation.error is not None or not (done or count):
            return None
        self._taken += len(new)
        events: list[OutputEvent]
        if isinstance(new, str):
            events = [ContentDelta(new)] if new else []
        else:
            events = [*(merged(new) if len(new) > 1 else new)]
            self._calls_are_complete += [each.complete for each in new if isinstance(each, CallEnd)]
        if generation.request.logprobs is not None:
            events.append(self._logprobs(slice(self.tokens_taken, count)))
        self.tokens_taken, self.finished = count, done
        if done:
            events.append(Finish(self._finish_reason(), generation.stop_string, self.usage))
        return events

    def _logprobs(self, span: slice) -> Logprobs:
        each = self.generation
        rows = zip(each.token_ids[span], each.logprobs[span], each.top_logprobs[span], strict=True)
        return Logprobs([ScoredToken(*row) for row in rows])

    def _finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        if self.generation.finish_reason == "length":
            return "length"
        calls = self._calls_are_complete
        return "tool_calls" if calls and all(calls) else "stop"


def require_chat_format(model: ServedModel) -> ChatFormat:
    if model.chat_format is None:
        raise ChatError("this model has no chat template: use /v1/completions, or --chat-template")
    return model.chat_format


def chat_tokens(model: ServedModel, chat: ChatRequest) -> tuple[int, ...]:
    """The prompt of a conversation, which may be longer than the context."""
    return require_chat_format(model).encode(chat, model.checkpoint.spec.context).tokens


def chat_choices(
    model: ServedModel, chat: ChatRequest, options: GenerationOptions, context: int
) -> list[Choice]:
    """The `n` answers to a conversation. `context` is the most tokens that a sequence may have."""
    format = require_chat_format(model)
    request = _base_request(model, options, chat.response_schema)
    with _prompt_faults(options.messages_field):
        prompt = format.encode(chat, model.checkpoint.spec.context)
        check_prompt_tokens(model.checkpoint, prompt.tokens)
    limit = _token_limit(options.messages_field, prompt.tokens, options, context)
    if options.max_tokens is None and "max_new_tokens" in model.checkpoint.generation:
        limit = min(limit, request.limit)
    request = replace(request, prompt=prompt.tokens, answer_start=prompt.answer_start, limit=limit)
    _checked_size(0, request, options.n)
    request = format.constrain(request, chat, ignore_eos=bool(options.settings.get("ignore_eos")))
    with faults_of("tools" if chat.constrains_calls else "response_schema"):
        return [
            _choice(model, request, index, format.parser(request, chat))
            for index in range(options.n)
        ]


def text_choices(
    model: ServedModel,
    prompts: Sequence[str | Sequence[int]],
    options: GenerationOptions,
    context: int,
    *,
    schema: ResponseSchema | None = None,
    scores_prompts: bool = False,
) -> list[Choice]:
    """The `n` continuations of each prompt, prompt by prompt."""
    shared = _base_request(model, options, schema)
    shared = replace(shared, scores_prompt=scores_prompts or shared.scores_prompt)
    choices: list[Choice] = []
    size = 0
    for prompt in prompts:
        with _prompt_faults("prompt"):
            tokens = encode_prompt(model.checkpoint, model.tokenizer, prompt)
        request = replace(
            shared, prompt=tokens, limit=_token_limit("prompt", tokens, options, context)
        )
        size = _checked_size(size, request, options.n)
        with faults_of("response_schema"):
            indices = range(len(choices), len(choices) + options.n)
            choices += [_choice(model, request, index, None) for index in indices]
    return choices


def _base_request(
    model: ServedModel, options: GenerationOptions, schema: ResponseSchema | None
) -> Request:
    """What all choices share: the settings, the grammar and the cache's scope, with no prompt."""
    # The body has validated the other settings. Only token ids depend on the model.
    with blaming("stop_token_ids"):
        tokens = options.settings.get("stop_token_ids") or ()
        check_stop_tokens(tokens, model.checkpoint.spec.vocabulary)
    with blaming("logit_bias"):
        request = check_settings(model.checkpoint, model.tokenizer, options.settings)
    with faults_of("response_schema"):
        grammar = None if schema is None else schema_grammar(schema.schema, strict=schema.strict)
    return replace(
        request,
        grammar=grammar,
        cache_scope=options.cache_scope,
        scores_prompt=options.prompt_logprobs is not None,
        prompt_alternatives=options.prompt_logprobs,
        keeps_special_tokens=options.keeps_special_tokens,
    )


def _choice(
    model: ServedModel, request: Request, index: int, parser: AnswerParser | None
) -> Choice:
    request = replace(request, sampling=replace(request.sampling, index=index))
    return Choice(Generation(request, model.tokenizer, model.checkpoint.spec.vocabulary, parser))


@contextmanager
def _prompt_faults(field: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if isinstance(error, ChatError) and error.part != "messages":
            raise
        # The chat format wraps what it catches in a `ChatError`.
        too_long = any(isinstance(each, PromptTooLongError) for each in (error, error.__cause__))
        raise refusal(field, error, CONTEXT_EXCEEDED if too_long else None) from error


def _token_limit(
    field: str, tokens: Sequence[int], options: GenerationOptions, context: int
) -> int:
    """How many tokens may follow this prompt, which came in the request's `field`."""
    room, wanted, name = context - len(tokens), options.max_tokens, options.max_tokens_field
    if wanted is not None and wanted > room and options.may_stop_at_context:
        wanted = None
    if (1 if wanted is None else wanted) > room:
        reason = (
            f"the maximum context length is {context} tokens, and {field} takes {len(tokens)}: "
            + (f"lower {name} to {room}" if room > 0 else "shorten it")
        )
        raise refusal(name if room > 0 else field, reason, CONTEXT_EXCEEDED)
    return room if wanted is None else wanted


def _checked_size(earlier: int, request: Request, n: int) -> int:
    """Adds this prompt's choices to the size of the `earlier` ones, and refuses too large a sum."""
    scores = request.scored_alternatives + 1 if request.scores_prompt else 0
    size = earlier + n * len(request.prompt) * (1 + scores)
    if size > MAX_REQUEST_TOKENS:
        reason = f"the choices hold more than {MAX_REQUEST_TOKENS:,} prompt tokens and scores"
        raise ApiError(400, f"{reason}: split the request", "n" if n > 1 else "prompt")
    return size
