"""Real clients run a tool loop with their default settings, streamed and not."""

import asyncio
import json

import openai
import pytest
from agent_model import NAME, TIDE, call
from serving import KEY, anthropic_client_of

QUESTION = "When is the tide in Tromsø?"
THOUGHT, CALL = "<think>Look it up.</think>", "One moment." + call("tide", '{"port": "Tromsø"}')
pytestmark = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def tide(stage):
    """The tool. Afterwards, the model must have seen its own call and the result."""
    ports = []

    def tide(port: str) -> str:
        """The next tide."""
        ports.append(port)
        stage.say("<think>So.</think>At noon.")
        return "12:00"

    # Some clients make their tools strict, and the grammar has these line breaks.
    stage.say(THOUGHT + CALL.replace(">{", ">\n{").replace("}<", "}\n<"))
    yield tide
    assert ports == ["Tromsø"]
    assert f"user|{QUESTION}<|end|><|turn|>assistant|" in stage.prompt
    assert CALL in stage.prompt and stage.prompt.endswith("|12:00<|end|><|turn|>assistant|")


def test_openai_chat_completions(stage, tide, streams):
    def ask():
        tools = [{"type": "function", "function": {**TIDE, "strict": False}}]
        fields = {"model": NAME, "messages": messages, "tools": tools}
        if not streams:
            return stage.openai.chat.completions.create(**fields).choices[0].message
        with stage.openai.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    while (message := ask()).tool_calls:
        messages.append(message)
        for each in message.tool_calls:
            result = tide(**json.loads(each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    assert message.content == "At noon." and THOUGHT in stage.prompt


def test_openai_responses(stage, tide, streams):
    def ask():
        fields = {"model": NAME, "input": items, "tools": [{"type": "function", **TIDE}]}
        if not streams:
            return stage.openai.responses.create(**fields)
        with stage.openai.responses.stream(**fields) as stream:
            return stream.get_final_response()

    items = [{"role": "user", "content": QUESTION}]
    while (last := (response := ask()).output[-1]).type == "function_call":
        result = tide(**json.loads(last.arguments))
        items += response.output
        items.append({"type": "function_call_output", "call_id": last.call_id, "output": result})
    assert response.output_text == "At noon." and THOUGHT in stage.prompt


def test_anthropic(stage, tide, streams):
    from anthropic import beta_tool

    runner = anthropic_client_of(stage.url).beta.messages.tool_runner(
        model=NAME,
        max_tokens=4096,
        tools=[beta_tool(tide)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=streams,
    )
    assert runner.until_done().content[-1].text == "At noon." and THOUGHT in stage.prompt


def async_openai(stage):
    return openai.AsyncOpenAI(base_url=f"{stage.url}/v1", api_key=KEY)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_openai_agents_sdk(stage, tide, streams, model, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)

    async def run():
        async with async_openai(stage) as client:
            agent = agents.Agent(
                name="Harbour master",
                model=getattr(agents, model)(NAME, client),
                tools=[agents.function_tool(tide)],
            )
            if not streams:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == "At noon."
    # Over chat completions this SDK does not send reasoning back.
    assert THOUGHT in stage.prompt or model == "OpenAIChatCompletionsModel"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["responses", "chat", "messages"])
def test_pydantic_ai(stage, tide, streams, protocol):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if protocol == "messages":
        model = AnthropicModel(NAME, provider=AnthropicProvider(base_url=stage.url, api_key=KEY))
    else:
        kind = OpenAIResponsesModel if protocol == "responses" else OpenAIChatModel
        model = kind(NAME, provider=OpenAIProvider(base_url=f"{stage.url}/v1", api_key=KEY))

    async def read_events(context, events):
        async for _ in events:
            pass

    async def run():
        async with Agent(model, tools=[tide]) as agent:
            return await agent.run(QUESTION, event_stream_handler=read_events if streams else None)

    assert asyncio.run(run()).output == "At noon." and THOUGHT in stage.prompt
