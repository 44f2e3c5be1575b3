"""Finds a model's chat format from what its template writes and which tokens it has."""

import functools

from graphfence.errors import InputError
from graphfence.inference.text.formats import json_calls, python_calls, xml_calls
from graphfence.inference.text.formats.base import ChatFormat
from graphfence.inference.text.formats.described import DescribedFormat
from graphfence.inference.text.formats.gemma_calls import GEMMA_4
from graphfence.inference.text.formats.harmony import HarmonyFormat, speaks_harmony
from graphfence.inference.text.formats.markup import CallSyntax, MarkupFormat, ReasoningMarkers
from graphfence.inference.text.template import PROBE_CALL, ChatTemplate
from graphfence.inference.text.tokenizer import Tokenizer

CALL_SYNTAXES: tuple[CallSyntax, ...] = (
    json_calls.HERMES,
    json_calls.GRANITE_3,
    json_calls.PHI_4_MINI,
    json_calls.MISTRAL_LIST,
    json_calls.MISTRAL,
    json_calls.DEEPSEEK_V3,
    json_calls.DEEPSEEK_V3_1,
    xml_calls.QWEN_XML,
    xml_calls.GLM_4_5,
    xml_calls.GLM_4_7,
    python_calls.OLMO_3,
    python_calls.LFM_2,
    GEMMA_4,
    json_calls.LLAMA_3,
)
_REASONING = (
    ReasoningMarkers("<|channel>thought", "<channel|>", markers=("<|channel>", "<channel|>")),
    *(
        ReasoningMarkers(*pair, markers=pair)
        for pair in (
            ("<think>", "</think>"),
            ("[THINK]", "[/THINK]"),
            ("<seed:think>", "</seed:think>"),
        )
    ),
)


@functools.lru_cache(maxsize=8)
def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    if not tokenizer.template_source:
        model = "a random: model" if tokenizer.pretrained is None else "this model"
        raise InputError(
            f"{model} has no chat template: give plain text, without --chat or messages"
        )
    template = ChatTemplate(tokenizer)
    if speaks_harmony(tokenizer, template):
        return HarmonyFormat(tokenizer, template)
    calls = _find_calls(tokenizer, template)
    is_native = calls is not None or not template.shows_tools
    is_described = not is_native and getattr(tokenizer.pretrained, "response_template", None)
    return (DescribedFormat if is_described else MarkupFormat)(
        tokenizer,
        template,
        calls=calls or json_calls.HERMES,
        reasoning=_find_reasoning(tokenizer, template),
        is_native=is_native,
    )


def _find_reasoning(tokenizer: Tokenizer, template: ChatTemplate) -> ReasoningMarkers | None:
    in_template = (
        m for m in _REASONING if m.opener in template.source or m.closer in template.source
    )
    in_vocabulary = (m for m in _REASONING if m.closer in tokenizer.added_tokens)
    return next(in_template, None) or next(in_vocabulary, None)


def _find_calls(tokenizer: Tokenizer, template: ChatTemplate) -> CallSyntax | None:
    if template.shows_calls:
        sample = template.call_sample.replace(f"[CALL_ID]{PROBE_CALL.id}", "").replace("'", '"')
        value = PROBE_CALL.arguments["key"]
        # What follows the value differs among the templates of one family, as with a call's id.
        heads = [(each, each.write([PROBE_CALL]).partition(value)[0]) for each in CALL_SYNTAXES]
        exact = (syntax for syntax, head in heads if head in sample)
        loose = (syntax for syntax, head in heads if _squeezed(head) in _squeezed(sample))
        found = next(exact, None) or next(loose, None)
    elif template.tools_field == "tools":
        found = json_calls.PHI_4_MINI
    else:
        # The template may tell the model how to call, or only have a place for calls.
        hints = template.offer if template.shows_tools else ""
        hints += template.source if template.tools_field else ""
        found = next((syntax for syntax in CALL_SYNTAXES if syntax.opener in hints), None)
        if (
            found is None
            and template.shows_tools
            and python_calls.LFM_2.opener in tokenizer.added_tokens
        ):
            found = python_calls.LFM_2
    return found


def _squeezed(text: str) -> str:
    return "".join(text.split())
