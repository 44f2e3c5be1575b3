"""What a chat request shows the template, and which functions its answer may call."""

import json
from typing import Any

from graphfence.inference.server.dialects import Dialect, spell_out
from graphfence.inference.server.errors import refusal
from graphfence.inference.server.harmony import harmony_turns, harmony_variables
from graphfence.inference.server.protocol import ChatBody, Function, Message
from graphfence.inference.text.tokenizer import Message as Turn


def callable_functions(body: ChatBody) -> list[Function]:
    """The functions that the answer may call."""
    functions = [Function.model_validate(tool["function"]) for tool in body.tools]
    choice = body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise refusal("tools", "two functions have the same name")
    if choice == "required" and not functions:
        raise refusal("tool_choice", "a call is required, but there are no tools")
    if isinstance(choice, str):
        return [] if choice == "none" else functions
    if named := [function for function in functions if function.name == choice.function.name]:
        return named
    raise refusal("tool_choice", f"{choice.function.name} is not among the tools")


def conversation(dialect: Dialect, body: ChatBody) -> tuple[list[Turn], dict[str, Any]]:
    """The messages, and the template's other variables."""
    variables = dict(body.chat_template_kwargs)
    if "tools" in variables:
        raise refusal("chat_template_kwargs", "cannot set tools: use the field tools")
    if body.reasoning_effort is not None:
        if "reasoning_effort" not in dialect.template:
            reason = "this model's chat template does not read it: leave it out"
            raise refusal("reasoning_effort", reason, "unsupported_parameter")
        variables["reasoning_effort"] = body.reasoning_effort
    # A model that sees tools calls them, and nothing would parse the call.
    tools = [] if body.tool_choice == "none" else body.tools
    if tools and dialect.shows_tools:
        variables["tools"] = tools
    turns = [_turn(dialect, message) for message in body.messages]
    if dialect.harmony is None:
        return spell_out(dialect, turns, tools), variables
    if tools and not dialect.shows_tools:
        raise refusal("tools", "this model's chat template does not show them: leave them out")
    return harmony_turns(turns), harmony_variables(variables)


def _turn(dialect: Dialect, message: Message) -> Turn:
    turn = message.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
    turn["content"] = "".join(part.text for part in message.content or ())
    if message.role == "developer" and "developer" not in dialect.template:
        turn["role"] = "system"
    if message.tool_calls:
        turn["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _values(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ]
    return turn


def _values(arguments: str | dict[str, Any]) -> Any:
    """Templates take an object. A call that was cut short comes back as the text that it is."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
