"""`graphfence serve` as a process, with real ranks and the `openai` client."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest
import torch
from checkpoints import SMOL, logits_of
from commands import run_in_process
from processes import children, ended
from serving import KEY, anthropic_client_of, client_of, metrics_of, served, wait_for
from transformers import AutoModelForCausalLM

from graphfence import LLM

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ON_CPU = ("--device", "cpu", "--cache-tokens", "2048")
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")
ENDLESS = {"prompt": "a", "max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
}


@pytest.fixture(scope="module")
def smol():
    with served(SMOL, "--ranks", "2", "--api-key", KEY, *ON_CPU) as server:
        server.client = client_of(server.url)
        yield server


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL, device="cpu") as llm:
        yield llm


def asking(text):
    return [{"role": "user", "content": text}]


def test_start_up_says_what_cannot_be_parsed_and_not_the_key(smol):
    assert "cannot be parsed" in smol.said and KEY not in smol.said


def test_concurrent_streams_have_the_text_of_generate(smol, llm):
    chats = [asking(text) for text in ("Name a river.", "Count to ten.", "Say hi.", "2 + 2?")]
    drawn = {"temperature": 1.2, "seed": 7, "frequency_penalty": 0.5, "logit_bias": {504: -100}}
    settings = [drawn, {"stop": [", 3"]}, {}, {}]

    def streamed(messages, fields):
        chunks = list(
            smol.client.chat.completions.create(
                model=SMOL,
                messages=messages,
                max_completion_tokens=12,
                stream=True,
                stream_options={"include_usage": True},
                **fields,
            )
        )
        choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
        text = "".join(choice.delta.content or "" for choice in choices)
        return text, choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(streamed, chats, settings))
    outputs = [
        llm.generate(messages, max_new_tokens=12, **fields)
        for messages, fields in zip(chats, settings, strict=True)
    ]
    assert found == [
        (out.text, out.finish_reason, len(out.prompt_ids), len(out.token_ids)) for out in outputs
    ]
    assert {reason for _, reason, _, _ in found} == {"stop", "length"}


def test_the_choices_of_a_batch_draw_as_its_prompts_do_in_generate(smol, llm):
    one, two, drawn = [504, 2068], [57, 744, 253], {"temperature": 1, "seed": 3}
    done = smol.client.completions.create(model=SMOL, prompt=[one, two], n=2, max_tokens=4, **drawn)
    texts = [out.text for out in llm.generate([one, one, two, two], max_new_tokens=4, **drawn)]
    assert [choice.text for choice in done.choices] == texts and len(set(texts)) == 4
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (5, 16)


def test_echo_scores_a_prompt_as_transformers_does_also_when_it_is_cached(smol, llm):
    text = "One, two, three, four, five, six, seven, eight, nine, ten. " * 3 + "Café 🦊 done"
    tokens = llm.generate(text, max_new_tokens=1).prompt_ids
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = logits_of(reference, tokens).log_softmax(-1)[:-1]

    def complete(**fields):
        return smol.client.completions.create(model=SMOL, prompt=text, **fields)

    complete(max_tokens=1)
    assert complete(max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0
    for new in (0, 1):
        choice = complete(max_tokens=new, echo=True, logprobs=1).choices[0]
        columns, scored = choice.logprobs, slice(1, len(tokens))
        assert choice.text.startswith(text) and len(columns.tokens) == len(tokens) + new
        assert columns.token_logprobs[0] is None and columns.top_logprobs[0] is None
        chosen = expected[range(len(tokens) - 1), tokens[1:]]
        assert columns.token_logprobs[scored] == pytest.approx(chosen.tolist(), abs=1e-3)
        best = [max(top.values()) for top in columns.top_logprobs[scored]]
        assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
        assert text[columns.text_offset[len(tokens) - 1] :] == " done"


def test_the_prefix_cache_is_scoped_by_the_first_field_that_names_a_scope(smol):
    def is_cached(**fields):
        asked = {"model": SMOL, "prompt": [77] * 17, "max_tokens": 1, "extra_body": fields}
        return smol.client.completions.create(**asked).usage.prompt_tokens_details.cached_tokens > 0

    assert [is_cached(), is_cached()] == [False, True]
    fields = {}
    for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt"):
        fields[name] = f"a {name}"
        assert [is_cached(**fields), is_cached(**{name: fields[name]})] == [False, True]
    assert not is_cached(cache_salt="", user=17)


def test_a_schema_and_tool_calls_are_enforced(smol):
    fields = {"model": SMOL, "messages": asking("Weather in Oslo?"), "max_tokens": 60}
    schema = {"name": "city", "schema": {**CITY, "additionalProperties": False}}
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": CITY}},
        {"type": "function", "function": {"name": "time"}},
    ]
    named = {"type": "function", "function": {"name": "time"}}
    chat = smol.client.chat.completions

    def streamed():
        one = {"tool_choice": "required", "parallel_tool_calls": False}
        with chat.stream(**fields, tools=tools[:1], **one) as stream:
            return stream.get_final_completion()

    with ThreadPoolExecutor(3) as pool:
        wanted = {"type": "json_schema", "json_schema": schema}
        pending = [
            pool.submit(chat.create, **fields, response_format=wanted),
            pool.submit(streamed),
            pool.submit(chat.create, **fields, tools=tools, tool_choice=named),
        ]
        plain, weather, clock = (each.result().choices[0] for each in pending)
    (call,) = weather.message.tool_calls
    assert (call.function.name, weather.finish_reason) == ("weather", "tool_calls")
    for text in (plain.message.content, call.function.arguments):
        values = json.loads(text)
        assert values.pop("city") in ("Oslo", "Rome") and values in ({"warm": w} for w in (0, 1))
    (call,) = clock.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("time", "{}")
    assert clock.message.content is None


@pytest.mark.slow
def test_responses_and_messages_run_a_tool_loop_and_reuse_its_prefix(smol):
    question = asking("Weather in Oslo?")
    create = partial(
        smol.client.responses.create,
        model=SMOL,
        tools=[{"type": "function", "name": "weather", "parameters": CITY}],
        prompt_cache_key="responses",
    )
    first = create(input=question, tool_choice={"type": "function", "name": "weather"})
    (call,) = first.output
    assert json.loads(call.arguments).keys() == {"city", "warm"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    second = create(input=[*question, call, result], max_output_tokens=2)
    assert [each.usage.input_tokens_details.cached_tokens > 0 for each in (first, second)] == [0, 1]

    create = partial(
        anthropic_client_of(smol.url).messages.create,
        model=SMOL,
        tools=[{"name": "weather", "input_schema": CITY}],
        metadata={"user_id": "messages"},
    )
    forced = {"type": "tool", "name": "weather"}
    asked = create(messages=question, tool_choice=forced, max_tokens=4000)
    (use,) = asked.content
    assert (use.input, asked.stop_reason) == (json.loads(call.arguments), "tool_use")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Rain."}
    turns = [*question, {"role": "assistant", "content": [use]}, *asking([result])]
    usage = create(messages=turns, max_tokens=2).usage
    assert asked.usage.cache_read_input_tokens == 0 < usage.cache_read_input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == second.usage.input_tokens


def test_a_client_that_leaves_frees_its_pages(smol):
    with smol.client.completions.create(model=SMOL, **ENDLESS) as stream:
        next(stream)
        busy = metrics_of(smol.url)
    assert busy["graphfence_requests_running"] == 1 and busy["graphfence_cache_used_tokens"] > 0
    wait_for(lambda: metrics_of(smol.url)["graphfence_cache_used_tokens"] == 0)
    idle = metrics_of(smol.url)
    assert idle["graphfence_steps_total"] - busy["graphfence_steps_total"] < 20
    assert idle["graphfence_time_to_first_token_seconds_count"] >= 1


def test_the_cache_bounds_the_context(smol):
    with pytest.raises(openai.BadRequestError, match="2048") as refused:
        smol.client.completions.create(model=SMOL, prompt=[1] * 2000, max_tokens=49)
    assert refused.value.code == "context_length_exceeded"


def drains(server, model, tokens, send_signal):
    ranks = children(server.pid)
    options = {"stream_options": {"include_usage": True}, "max_tokens": tokens}
    stream = client_of(server.url).completions.create(model=model, **{**ENDLESS, **options})
    send_signal()
    assert list(stream)[-1].usage.completion_tokens == tokens
    server.wait(60)
    assert len(ranks) == 2 and ended(ranks)


def test_sigterm_to_the_whole_group_drains_and_exits(smol):
    drains(smol, SMOL, 8, lambda: os.killpg(smol.pid, signal.SIGTERM))
    assert smol.returncode == 0 and "Traceback" not in smol.stderr.read()


def test_a_dead_rank_fails_open_requests_and_ends_the_server():
    with served("random:micro", "--ranks", "2", *ON_CPU) as server:
        ranks = children(server.pid)
        stream = client_of(server.url).completions.create(model="random:micro", **ENDLESS)
        psutil.Process(max(ranks, key=ranks.get)).kill()
        with pytest.raises(openai.APIError, match="rank 1"):
            list(stream)
        assert server.wait(60) == 3 and ended(ranks)
        (line,) = server.stderr.read().splitlines()
        assert line.startswith("error: rank 1")


@pytest.mark.slow
def test_under_torchrun_rank_0_serves_and_the_other_follows_through_a_drain():
    with served("random:micro", *ON_CPU, launcher=TORCHRUN) as server:
        time.sleep(2)
        drains(server, "random:micro", 200, server.terminate)


def test_a_port_in_use_is_one_line_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run_in_process("serve", "no/such-model", "--port", taken.getsockname()[1]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "already in use" in line and "--port" in line
