"""What is rewritten for a template, what is refused, and how it is asked to reason."""

import codecs
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from chat_models import HELLO, byte_tokenizer, prompt_text, real_tokenizer
from checkpoints import write_checkpoint, write_tokenizer
from commands import run_in_process

from graphfence import InputError
from graphfence.inference.text.chat import ChatRequest, Message, ResponseSchema, Tool, ToolCall
from graphfence.inference.text.tokenizer import read_chat_template

TOOLS = (Tool("tide", "Tides.", {"type": "object", "properties": {"port": {"type": "string"}}}),)


def called(*ports, content="", id="call_0123456789abcdefghijklmn"):
    calls = tuple(ToolCall("tide", {"port": port}, id + port) for port in ports)
    results = [Message("tool", f"{port} at 6", call_id=id + port) for port in reversed(ports)]
    return (*HELLO, Message("assistant", content, calls=calls), *results)


def test_mistral_gets_short_ids_that_still_pair_calls_with_results():
    text = prompt_text(real_tokenizer("mistral_nemo"), ChatRequest(called("Hull", "Cork"), TOOLS))
    calls = json.loads(text.partition("[TOOL_CALLS]")[2].partition("</s>")[0])
    for call in calls:
        assert f'{call["arguments"]["port"]} at 6, "call_id": "{call["id"]}"' in text
    assert len({call["id"] for call in calls}) == 2


def test_llama_gets_one_call_a_turn_and_each_result_after_its_call():
    text = prompt_text(real_tokenizer("llama3_1"), ChatRequest(called("Hull", "Cork"), TOOLS))
    places = [text.index(each) for each in ('"Hull"}', "Hull at 6", '"Cork"}', "Cork at 6")]
    assert places == sorted(places) and text.count("ipython<|end_header_id|>") == 2


def test_gemma_3_gets_a_result_and_the_next_question_as_one_turn():
    chat = ChatRequest((*called("Hull"), Message("user", "Be brief.")), TOOLS)
    assert "Hull at 6\n</tool_response>\n\nBe brief.<end" in prompt_text(
        real_tokenizer("gemma3"), chat
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4_7", "gemma4", "olmo3_instruct"])
def test_a_conversation_that_the_template_holds_is_not_rewritten(name):
    tokenizer = real_tokenizer(name)
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": {"a": "[b]"}}}
    turns = [
        {"role": "system", "content": "Be <b>brief</b>."},
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "content": "[6]", "tool_call_id": "1"},
    ]
    messages = (
        Message(**turns[0]),
        *HELLO,
        Message("assistant", "So.", "Hm.", (ToolCall("tide", {"a": "[b]"}, "1"),)),
        Message("tool", "[6]", call_id="1"),
    )
    # Gemma 4's template ends the model's turn after that text, and opens none for the answer.
    opening = "<|turn>model\n" * (name == "gemma4")
    assert prompt_text(tokenizer, ChatRequest(messages, TOOLS)) == (
        tokenizer.pretrained.apply_chat_template(
            turns, [TOOLS[0].definition()], add_generation_prompt=True, tokenize=False
        )
        + opening
    )


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "gptoss", "olmo3_instruct"])
def test_a_call_that_was_cut_short_is_taken_back(name):
    turn = Message("assistant", calls=(ToolCall.from_json("tide", '{"port": "Hu', "1"),))
    chat = ChatRequest((*HELLO, turn, Message("tool", "Invalid.", call_id="1")), TOOLS)
    assert "Hu" in prompt_text(real_tokenizer(name), chat)


def test_what_no_rewrite_can_keep_is_refused_by_name():
    with pytest.raises(InputError, match="would drop message 2, whose role is 'narrator'"):
        prompt_text(real_tokenizer("phi3"), ChatRequest((*HELLO, Message("narrator", "Later."))))


def test_gpt_oss_is_shown_the_schema_at_the_end_of_the_developer_message():
    chat = ChatRequest(HELLO, response_schema=ResponseSchema({"const": 1}, name="one"))
    section = '# Response Formats\n\n## one\n\n{"const":1}<|end|><|start|>user'
    tokenizer = real_tokenizer("gptoss")
    assert f"<|end|><|start|>developer<|message|>{section}" in prompt_text(tokenizer, chat)
    assert f"namespace functions\n\n{section}" in prompt_text(tokenizer, replace(chat, tools=TOOLS))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "high", {"thinking": True}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("gptoss", "xhigh", {"reasoning_effort": "high"}),
    ],
)
def test_an_effort_sets_the_templates_own_switch(name, effort, variables):
    tokenizer, chat = real_tokenizer(name), ChatRequest(HELLO)
    text = prompt_text(tokenizer, replace(chat, reasoning_effort=effort))
    assert text == prompt_text(tokenizer, replace(chat, variables=variables))
    assert text != prompt_text(tokenizer, chat)


def test_an_effort_that_cannot_be_followed_is_refused_but_a_hint_is_not():
    plain = byte_tokenizer("{{ messages[0].content }}")
    with pytest.raises(InputError, match="does not reason"):
        prompt_text(plain, ChatRequest(HELLO, reasoning_effort="high"))
    assert prompt_text(plain, ChatRequest(HELLO, reasoning_effort="none")) == "Hello."
    assert prompt_text(plain, ChatRequest(HELLO, thinking=True)) == "Hello."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("model"), "llama")
    write_tokenizer(folder, chat_template="a {{ messages[0].content }}")
    return folder


def test_a_template_file_replaces_the_checkpoints(folder, tmp_path):
    template, output = tmp_path / "t.jinja", tmp_path / "out.json"
    template.write_bytes(
        codecs.BOM_UTF8 + b"{% if true %}\r\nb {{ messages[0].content }}{% endif %}\r\n"
    )
    common = ["generate", folder, "--device=cpu", "--max-new-tokens=1", f"--json={output}"]
    assert run_in_process(*common, "--chat", "--prompt=c", f"--chat-template={template}") == 0
    [done] = json.loads(output.read_text())["outputs"]
    expected = write_tokenizer(tmp_path).encode("b c", add_special_tokens=False)
    assert done["prompt_ids"] == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot be read"),
        (b"", "not a Jinja template"),
        (b'{"chat_template": "{{ messages }}"}', "not a Jinja template"),
        (b"{{ messages }}\n{% for %}", "line 2"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
        (b" " * (2**20 + 1), "more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_template_file_gets_one_clear_error(tmp_path, data, words):
    if data is not None:
        (tmp_path / "t").write_bytes(data)
    with pytest.raises(InputError, match=words):
        read_chat_template(tmp_path / "t")


def test_a_conversation_needs_neither_llguidance_nor_the_servers_packages(folder):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["llguidance", "pydantic", "pydantic_core", "fastapi"]))
import graphfence, graphfence.cli.app
with graphfence.LLM({str(folder)!r}, device="cpu") as llm:
    print(len(llm.generate("b", chat=True, stop="zz", max_new_tokens=2, ignore_eos=True).token_ids))
    llm.generate("b", json_schema={{}})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2\n" and "pip install llguidance" in done.stderr, done.stderr
