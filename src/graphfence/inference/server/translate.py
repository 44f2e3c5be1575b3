"""From a request's body to generations. It tokenizes and compiles, so not on the event loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.settings import Prompt, check_settings, encode_prompt
from graphfence.inference.scheduling.request import Request
from graphfence.inference.server.choices import ChatChoice, Choice, TextChoice
from graphfence.inference.server.conversation import callable_functions, conversation
from graphfence.inference.server.dialects import HERMES, Dialect
from graphfence.inference.server.errors import ApiError, blaming, refusal
from graphfence.inference.server.harmony import ChannelParser
from graphfence.inference.server.parsing import MarkupParser, Parser, TemplateParser
from graphfence.inference.server.protocol import Body, ChatBody, CompletionBody, Function
from graphfence.inference.server.served import ServedModel
from graphfence.inference.server.tool_grammar import argument_grammars, tool_grammar
from graphfence.inference.text.formats.harmony import Channels, Harmony
from graphfence.inference.text.grammar import schema_grammar

# Over all choices of a request. Each log-probability counts as one more.
MAX_REQUEST_TOKENS = 2**24
_AS_GIVEN = {
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "stop",
    "temperature",
    "top_p",
}
_PROMPT_END_TOKENS = 64
_TOO_LONG = "context_length_exceeded"


def completion_choices(model: ServedModel, body: CompletionBody, context: int) -> list[Choice]:
    shared = _settings(model, body, body.logprobs)
    shared = replace(shared, scores_prompt=body.echo and body.logprobs is not None)
    choices: list[Choice] = []
    size = 0
    for prompt in body.prompt:
        tokens = _tokens(model, "prompt", prompt, {})
        limit = _limit("prompt", tokens, "max_tokens", body.max_tokens, context)
        request = replace(shared, prompt=tokens, limit=limit)
        size = _checked_size(size, request, body.n)
        echo = None
        if body.echo:
            echo = prompt if isinstance(prompt, str) else model.tokenizer.decode(tokens, True)
        for index in range(len(choices), len(choices) + body.n):
            generation = _generation(model, request, index, "response_format")
            choices.append(TextChoice(model, generation, index, echo))
    return choices


def chat_choices(model: ServedModel, body: ChatBody, context: int) -> list[Choice]:
    if (dialect := model.dialect) is None:
        raise refusal("messages", "this model has no chat template: use /v1/completions")
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "needs logprobs to be true")
    request = _settings(model, body, body.top_logprobs if body.logprobs else None)
    functions = callable_functions(body)
    tokens = _tokens(model, "messages", *conversation(dialect, body))
    field = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    limit = _limit("messages", tokens, field, getattr(body, field), context)
    if getattr(body, field) is None and "max_new_tokens" in model.checkpoint.generation:
        limit = min(limit, request.limit)
    request = replace(request, prompt=tokens, limit=limit)
    _checked_size(0, request, body.n)
    if dialect.harmony is not None:
        return _harmony_choices(model, dialect.harmony, body, request, functions)
    return _markup_choices(model, dialect, body, request, functions)


def _harmony_choices(
    model: ServedModel,
    harmony: Harmony,
    body: ChatBody,
    request: Request,
    functions: Sequence[Function],
) -> list[Choice]:
    forced = bool(functions) and body.tool_choice != "auto"
    held = forced or request.grammar is not None or any(each.strict for each in functions)
    with blaming(culprit := "tools" if functions else "response_format"):
        arguments = argument_grammars(functions, forced) if held else None
        request = harmony.request(request, body.ignore_eos, arguments, forced)
    names, several = {function.name for function in functions}, body.parallel_tool_calls
    choices: list[Choice] = []
    for index in range(body.n):
        channels = Channels(harmony, request.prompt, names)
        generation = _generation(model, request, index, culprit, channels)
        choices.append(ChatChoice(model, generation, index, ChannelParser(channels), several))
    return choices


def _markup_choices(
    model: ServedModel,
    dialect: Dialect,
    body: ChatBody,
    request: Request,
    functions: Sequence[Function],
) -> list[Choice]:
    forced = bool(functions) and body.tool_choice != "auto"
    form = (dialect.calls or (HERMES if forced else None)) if functions else None
    # A grammar leaves no room for reasoning before the answer.
    constrained = forced or request.grammar is not None
    thought = None if constrained else dialect.thought
    grammar, culprit = request.grammar, "response_format"
    if functions and (constrained or any(function.strict for function in functions)):
        if form is None:
            raise refusal(
                "tools",
                "this model's own format of calls cannot be held to strict or response_format: "
                'leave them out, or make tool_choice "required"',
            )
        with blaming(culprit := "tools"):
            grammar = tool_grammar(
                form,
                functions,
                model.added_tokens,
                several=body.parallel_tool_calls and isinstance(body.tool_choice, str),
                forced=forced,
                answer=grammar,
                thought=thought or (),
            )

    # A template may have opened the reasoning itself.
    text = model.tokenizer.decode(request.prompt[-_PROMPT_END_TOKENS:], True)

    def parser() -> Parser | None:
        if dialect.response_template is not None and not constrained:
            tools = body.tools or None
            own = model.tokenizer.pretrained.get_response_parser(prefix=text, tools=tools)
            return TemplateParser(own)
        if form is None and thought is None:
            return None
        return MarkupParser(form, {function.name for function in functions}, thought, text)

    parsers = [parser() for _ in range(body.n)]
    keeps = parsers[0] is not None
    request = replace(request, grammar=grammar, keeps_special_tokens=keeps)
    several = body.parallel_tool_calls
    return [
        ChatChoice(model, _generation(model, request, index, culprit), index, each, several)
        for index, each in enumerate(parsers)
    ]


def _settings(model: ServedModel, body: Body, logprobs: int | None) -> Request:
    settings = {name: getattr(body, name) for name in _AS_GIVEN}
    settings["logprobs"] = logprobs
    settings["seed"] = None if body.seed is None else body.seed % 2**63
    settings["top_k"] = None if body.top_k is None else max(body.top_k, 0)
    # The protocol has checked all else.
    with blaming("logit_bias"):
        request = check_settings(model.checkpoint, model.tokenizer, settings)
    request = replace(request, cache_scope=body.cache_scope)
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return request
    schema = wanted.json_schema.value if wanted.json_schema else {"type": "object"}
    with blaming("response_format"):
        return replace(request, grammar=schema_grammar(schema))


def _tokens(
    model: ServedModel, field: str, prompt: Prompt, variables: Mapping[str, Any]
) -> tuple[int, ...]:
    try:
        return encode_prompt(
            model.checkpoint, model.tokenizer, prompt, chat_template_kwargs=variables
        )
    except InputError as error:
        reason = str(error)
        field = "chat_template_kwargs" if reason.startswith("chat_template_kwargs") else field
        # Clients look for this code, and then drop old messages.
        raise refusal(field, reason, _TOO_LONG if "model's context" in reason else None) from error


def _limit(field: str, tokens: Sequence[int], name: str, wanted: int | None, context: int) -> int:
    room = context - len(tokens)
    if (1 if wanted is None else wanted) > room:
        reason = (
            f"the maximum context length is {context} tokens, and {field} takes {len(tokens)}: "
            + (f"lower {name} to {room}" if room > 0 else "shorten it")
        )
        raise refusal(name if room > 0 else field, reason, _TOO_LONG)
    return room if wanted is None else wanted


def _checked_size(earlier: int, request: Request, n: int) -> int:
    scores = (request.logprobs or 0) + 1 if request.scores_prompt else 0
    size = earlier + n * len(request.prompt) * (1 + scores)
    if size > MAX_REQUEST_TOKENS:
        reason = f"the choices hold more than {MAX_REQUEST_TOKENS:,} prompt tokens and scores"
        raise ApiError(400, f"{reason}: split the request", "n" if n > 1 else "prompt")
    return size


def _generation(
    model: ServedModel, request: Request, index: int, culprit: str, stream: Channels | None = None
) -> Generation:
    request = replace(request, sampling=replace(request.sampling, index=index))
    with blaming(culprit):
        return Generation(request, model.tokenizer, model.checkpoint.spec.vocabulary, stream)
