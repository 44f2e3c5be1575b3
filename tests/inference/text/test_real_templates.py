"""Seeded properties of every real chat template that is at hand."""

import random
import re
from dataclasses import replace

import pytest
from chat_models import HELLO, answer, real_templates, real_tokenizer

from graphfence.inference.text.chat import ChatRequest, Message, Tool, ToolCall, ToolChoice
from graphfence.inference.text.formats.detect import chat_format

# The many revisions of a template, and its variants for training, run only with the slow tests.
TEMPLATES = [
    pytest.param(name, marks=[pytest.mark.slow] * bool(re.search(r"_training|_v\d+$", name)))
    for name in real_templates()
]
CONTEXT = 10**6
DAYS = {"type": "integer", "enum": [1, 3, 7], "default": 1}
IDS = ["abcdefghi", "call_0123456789abcdefghijklmn", "1", "toolu_01A-b", ""]


def conversation(rng, text):
    """Any order of turns that OpenAI's protocol allows. `text` makes each piece of text."""
    messages = []
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "calls", "calls"])
        if kind != "calls":
            is_empty = kind == "assistant" and rng.random() < 0.3
            messages.append(Message(kind, "" if is_empty else text(kind)))
            continue
        ids = rng.sample(IDS, rng.randint(1, 3))
        calls = tuple(ToolCall("tide", {"port": text("call"), "days": 3}, id) for id in ids)
        said = rng.choice(["", None]) is None and text("assistant")
        messages.append(Message("assistant", said or "", rng.choice(["", "Hm."]), calls))
        messages += [Message("tool", text("tool"), call_id=id) for id in rng.sample(ids, len(ids))]
    if messages[-1].role not in ("user", "tool"):
        messages.append(Message("user", text("user")))
    schema = {"type": "object", "properties": {"port": {"type": "string"}, "days": DAYS}}
    tools = rng.choice([0, 1, 1]) and (Tool("tide", text("tool"), schema), Tool("clock"))
    return ChatRequest(tuple(messages), tools or ())


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_is_lost_and_none_becomes_a_control_token(name):
    tokenizer = real_tokenizer(name)
    format, added = chat_format(tokenizer), set(tokenizer.added_tokens.values())

    def encode(seed, is_hostile):
        rng, texts = random.Random(seed), []

        def text(role):
            may_mark = role in ("system", "developer", "assistant")
            tokens = sorted(tokenizer.special_tokens if may_mark else tokenizer.added_tokens)
            # Quotes would be escaped by some templates, which hides the text from the check below.
            spelling = "".join(rng.choices([each for each in tokens if '"' not in each], k=3))
            texts.append(f"T{len(texts)}a{spelling * is_hostile}z")
            return texts[-1]

        return format.encode(conversation(random.Random(seed), text), CONTEXT).tokens, texts

    for seed in (f"{name}{number}" for number in range(8)):
        (harmless, _), (hostile, texts) = encode(seed, False), encode(seed, True)
        assert [t for t in hostile if t in added] == [t for t in harmless if t in added], seed
        prompt = tokenizer.decode(hostile, True)
        assert [text for text in texts if text not in prompt] == [], seed


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_ordinary_conversation_has_the_tokens_that_transformers_gives(name):
    tokenizer = real_tokenizer(name)
    texts = ["Is a[0] < <b>?", "It is [1].", "And 東京?"]
    turns = [
        {"role": r, "content": t} for r, t in zip(["user", "assistant", "user"], texts, strict=True)
    ]
    ours = chat_format(tokenizer).encode(ChatRequest(tuple(Message(**t) for t in turns)), CONTEXT)
    parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    tools = [] if "tool_use" in name else None
    apply = tokenizer.pretrained.apply_chat_template
    how = {"add_generation_prompt": True, "return_dict": False, "tools": tools}
    takes_only_parts = re.match(r"idefics|llava|smolvlm(_training)?$", name)
    expected = apply(parts if takes_only_parts else turns, **how)
    assert list(ours.tokens) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_streamed_answer_is_the_whole_one_however_it_is_cut(name):
    tokenizer, rng = real_tokenizer(name), random.Random(name)
    format = chat_format(tokenizer)
    chat = ChatRequest(HELLO, tools=(Tool("tide"),))
    pieces = [*tokenizer.added_tokens.keys() - {"</s>"}]
    pieces = [*sorted(pieces), " ", "\n", "é🦊", "Yes.", "{", "}", '"', "<", "<think>", "</think>"]
    if format.write_calls is not None:
        call = format.write_calls([ToolCall("tide", {"port": "Hull"})])
        pieces += [call, call[: len(call) // 2], call[:-3]] * 4
    for _ in range(5):
        script = "".join(rng.choices(pieces, k=8))
        how = {"cut": rng.random() < 0.5, "stop": rng.choice([(), ("s.",)])}
        whole = answer(tokenizer, script, chat, reads_after=lambda n: False, **how)
        for often in (1, 0.3):
            cut = lambda n, often=often: rng.random() < often  # noqa: E731
            assert answer(tokenizer, script, chat, reads_after=cut, **how) == whole, script


PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "name": {"type": "string"}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "at": {"$ref": "#/$defs/place"},
        "code": {"type": "string"},
        "days": DAYS,
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["code", "days"],
    "$defs": {"place": PLACE},
}
VALUES = {
    "at": {"lat": 53.7, "name": "Hull"},
    "code": "007",
    "days": 3,
    "exact": True,
    "note": 'a <b>, "c" é',
    "tags": ["x", "y z"],
}


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_6", "nemotron_3_nano"),
        *("glm4moe", "glm4_7", "glm5_3", "laguna", "gemma4", "gemma4_v10", "olmo3_instruct"),
        *("mistral_large_4", "lfm2_v2", "deepseekv3", "deepseekv3_v5", "llama3_1", "gptoss"),
    ],
)
def test_calls_as_the_template_writes_them_are_parsed_and_allowed(name):
    """The template is the reference: the answer is cut out of what it renders."""
    tokenizer = real_tokenizer(name)
    format = chat_format(tokenizer)
    tools = (Tool("tide", "Tides.", PARAMETERS), Tool("clock"))
    free = ChatRequest(HELLO, tools)
    strict = replace(free, tools=tuple(replace(tool, strict=True) for tool in tools))
    forced = replace(strict, tool_choice=ToolChoice("required"))

    def written(*calls):
        turns = (*HELLO, Message("assistant", calls=calls))
        chat = replace(free, messages=turns, variables={"add_generation_prompt": False})
        text = tokenizer.decode(format.encode(chat, CONTEXT).tokens, True).rpartition("Hello.")[2]
        if name in ("llama3_1", "gptoss"):
            return re.search(r'(\{"name"| to=functions).*\}', text)[0]
        syntax = format.calls
        ending = re.findall(
            "|".join([*map(re.escape, syntax.markers), r"\}"]), syntax.write(calls)
        )[-1]
        body = text[text.index(syntax.opener) : text.rindex(ending) + len(ending)]
        is_reasoning = format.encode(free, CONTEXT).answer_start == "reasoning"
        return "Hm.\n</think>\n\n" * is_reasoning + body

    calls = [ToolCall("tide", VALUES), ToolCall("clock", {})][
        : 1 if name in ("llama3_1", "gptoss") else 2
    ]
    for chat in (free, strict, forced):
        done = answer(tokenizer, written(*calls), chat)
        assert done, written(*calls)
        assert done.values == [(call.name, call.arguments) for call in calls]
        assert (done.content, done.finish) == ("", "tool_calls")
    for wrong in (
        ToolCall("tide", {"code": "a", "days": 2}),
        ToolCall("tide", {"days": 3}),
        ToolCall("tide", {"code": "a", "days": 3, "other": 1}),
        ToolCall("tide", {"code": "a", "days": 3, "tags": [1]}),
        ToolCall("wave", {}),
    ):
        assert answer(tokenizer, written(wrong), forced) is None, wrong
        assert answer(tokenizer, written(wrong), strict) is None, wrong
    text = written(calls[0])
    cut = answer(tokenizer, text[: text.index("007") + 1], free)
    assert [name for name, _ in cut.calls] == ["tide"] and cut.finish == "stop"
