"""What protocols share when they turn their items and tools into a `ChatRequest`."""

from collections.abc import Iterable
from itertools import groupby

from graphfence.inference.server.protocols.bodies import MAX_MESSAGES
from graphfence.inference.text.chat import ChatError, Message, Tool


def whole_turns(pieces: Iterable[Message]) -> tuple[Message, ...]:
    """Joins each run of assistant messages into one turn.

    Some protocols send a turn's reasoning, text and calls as separate items, but a chat template
    needs them in one message.
    """
    messages: list[Message] = []
    for role, group in groupby(pieces, key=lambda piece: piece.role):
        run = list(group)
        if role == "assistant":
            content = "\n".join(piece.content for piece in run if piece.content)
            reasoning = "\n".join(piece.reasoning for piece in run if piece.reasoning)
            calls = tuple(call for piece in run for call in piece.calls)
            run = [Message(role, content=content, reasoning=reasoning, calls=calls)]
        messages += run
    if len(messages) > MAX_MESSAGES:
        raise ChatError(f"there are more than {MAX_MESSAGES:,} messages and tool results")
    return tuple(messages)


def custom_tool(name: str, description: str, grammar: str | None) -> Tool:
    """A tool that takes free text. Its grammar is shown to the model, and is not enforced."""
    if grammar is not None:
        description += f"\nThe input must fit this grammar:\n{grammar}"
    return Tool(name, description.strip(), free_text=True)
