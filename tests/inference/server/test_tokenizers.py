"""Tokenizers that are unlike SmolLM2's, behind the HTTP layer."""

import openai
import pytest
from checkpoints import write_checkpoint
from serving import scripted
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.served import served_model
from graphfence.inference.text.tokenizer import open_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

HELLO = [{"role": "user", "content": "a"}]


def server_with(folder, words, decoder=None, **fields):
    write_checkpoint(folder, "llama")
    vocabulary = {word: token for token, word in enumerate(["</s>", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    backend.pre_tokenizer = (pre_tokenizers.Metaspace if decoder else pre_tokenizers.Whitespace)()
    if decoder:
        backend.decoder = decoder
    fast = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **fields)
    fast.save_pretrained(folder)
    checkpoint = open_checkpoint(str(folder))
    return scripted(served_model(checkpoint, open_tokenizer(checkpoint), "tiny"))


def test_a_completion_keeps_the_space_that_sentencepiece_drops(tmp_path):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    with server_with(tmp_path, ["▁a", "▁b", "c"], decoder) as server:
        for script, text in (([2, 3], " bc"), ([3, 2], "c b")):
            server.engine.script = script
            done = server.client.completions.create(model="tiny", prompt="a", max_tokens=2)
            assert done.choices[0].text == text


def test_a_tokenizer_that_llguidance_cannot_read_loses_only_grammars(tmp_path, caplog):
    with server_with(tmp_path, ["a", "b"], chat_template="{{ messages[0].content }}") as server:
        assert "will be refused" in caplog.text
        server.engine.script = [2, 1]
        fields = {"model": "tiny", "messages": HELLO, "max_tokens": 2}
        choice = server.client.chat.completions.create(**fields, logprobs=True).choices[0]
        assert choice.message.content == "b a"
        assert [entry.token for entry in choice.logprobs.content] == ["b", "a"]
        with pytest.raises(openai.BadRequestError, match="response_format"):
            server.client.chat.completions.create(**fields, response_format={"type": "json_object"})


@pytest.mark.parametrize("described", [True, False])
def test_an_unknown_format_is_parsed_by_its_response_template_or_noted(tmp_path, caplog, described):
    call = {"type": "function", "function": {"name": "f", "arguments": "{content}"}}
    calls = {"open": "<f>", "close": "</f>", "content": "json", "transform": call}
    own = {"start_anchor": "a", "fields": {"tool_calls": calls, "content": {}}}
    fields = {"chat_template": "{{ tools }} a", **({"response_template": own} if described else {})}
    with server_with(tmp_path, ["a", '<f>{"x":1}</f>'], **fields) as server:
        server.engine.script = [2]
        tools = [{"type": "function", "function": {"name": "f"}}]
        answer = server.client.chat.completions.create(
            model="tiny", messages=HELLO, tools=tools, max_tokens=1
        )
    message = answer.choices[0].message
    assert ("cannot be parsed" in caplog.text) != described
    if described:
        assert [each.function.arguments for each in message.tool_calls] == ['{"x": 1}']
    else:
        assert (message.content, message.tool_calls) == ('<f>{"x":1}</f>', None)
