"""Chat formats over tiny tokenizers in memory, and answers that are fed to them token by token."""

import functools
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from graphfence.inference.engine.generation import Generation
from graphfence.inference.scheduling.request import Request
from graphfence.inference.server.choices import Choice
from graphfence.inference.text import events
from graphfence.inference.text.chat import ChatRequest, Message
from graphfence.inference.text.formats.detect import chat_format
from graphfence.inference.text.schemas import schema_grammar
from graphfence.inference.text.tokenizer import PretrainedTokenizer

HELLO = (Message("user", "Hello."),)
# What looks like a special token in a template, and what real tokenizers add as plain markers.
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s{}'+]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>",
)
_MARKER = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>")


def real_templates():
    """Other people's templates, by name: those of `trl`, and any beside the checkout."""
    trl = importlib.util.find_spec("trl")
    folders = {"shared-": Path(__file__).resolve().parents[2] / "shared" / "templates"}
    if trl is not None:
        folders[""] = Path(trl.submodule_search_locations[0]) / "chat_templates"
    return {
        prefix + path.stem: path
        for prefix, folder in folders.items()
        for path in sorted(folder.glob("*.jinja"))
    }


def byte_tokenizer(template, special=None, added=None, words=()):
    """A token for each byte and word. By default the added tokens are guessed from the template."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = [split.pre_tokenize_str(word)[0][0] for word in words]
    vocabulary = dict.fromkeys([*sorted(split.alphabet()), *spelt])
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = split, decoders.ByteLevel()
    guessed = {
        *_SPECIAL.findall(template),
        *["<|return|>", "<|constrain|>"] * ("<|call|>" in template),
    }
    backend.add_special_tokens(["<s>", "</s>", *(sorted(guessed) if special is None else special)])
    backend.add_tokens(sorted(set(_MARKER.findall(template))) if added is None else list(added))
    fast = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return PretrainedTokenizer(fast, template)


@functools.cache
def real_tokenizer(name):
    import pytest

    if (path := real_templates().get(name)) is None:
        pytest.skip(f"needs the template {name} of trl")
    return byte_tokenizer(path.read_text())


def spelt(tokenizer, text):
    """The text in ordinary tokens, whatever it spells."""
    return [token for letter in text for token in tokenizer.encode(letter)]


def prompt_text(tokenizer, chat):
    return tokenizer.decode(chat_format(tokenizer).encode(chat, 10**6).tokens, True)


@dataclass
class Answer:
    reasoning: str
    content: str
    calls: list
    finish: str

    @property
    def parts(self):
        return self.reasoning, self.content, self.calls

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def begin(tokenizer, chat, limit=10**6, stop=()):
    format, wanted = chat_format(tokenizer), chat.response_schema
    prompt = format.encode(chat, 10**6)
    request = Request(
        prompt.tokens,
        limit,
        end_tokens=(tokenizer.pretrained.eos_token_id,),
        stop=tuple(stop),
        answer_start=prompt.answer_start,
        grammar=wanted and schema_grammar(wanted.schema, strict=wanted.strict),
    )
    request = format.constrain(request, chat, ignore_eos=False)
    return Generation(request, tokenizer, len(tokenizer.pretrained), format.parser(request, chat))


def answer(tokenizer, script, chat=None, *, cut=False, stop=(), reads_after=None):
    """What a client gets when the model writes `script` and ends its turn, or is `cut` off.

    It is None if a mask forbids a token. The client reads when `reads_after(n)` is true of token n.
    """
    tokens = tokenizer.encode(script) if isinstance(script, str) else script
    tokens = tokens if cut else [*tokens, tokenizer.pretrained.eos_token_id]
    limit = len(tokens) + (not cut)
    choice = Choice(generation := begin(tokenizer, chat or ChatRequest(HELLO), limit, stop))
    seen = []
    for number, token in enumerate(tokens):
        if generation.matcher and not generation.allowed()[token // 8] >> token % 8 & 1:
            return None
        if generation.done and generation.matcher and token not in generation.request.end_tokens:
            return None
        generation.add(token)
        if reads_after is None or reads_after(number):
            seen += choice.take() or []
    assert generation.error is None, generation.error
    return _joined([*seen, *(choice.take() or [])])


def _joined(seen):
    *pieces, finish = seen
    result, in_call = Answer("", "", [], finish.reason), False
    for event in pieces:
        assert in_call == isinstance(event, events.ArgumentsDelta | events.CallEnd), seen
        in_call = isinstance(event, events.CallStart | events.ArgumentsDelta)
        match event:
            case events.ReasoningDelta(text):
                result.reasoning += text
            case events.ContentDelta(text):
                result.content += text
            case events.CallStart(name):
                result.calls.append((name, ""))
            case events.ArgumentsDelta(text):
                result.calls[-1] = (result.calls[-1][0], result.calls[-1][1] + text)
    assert not in_call, seen
    return result
