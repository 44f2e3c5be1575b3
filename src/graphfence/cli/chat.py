"""`graphfence chat`."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.cli.output import print_pieces
from graphfence.cli.settings import SettingFlags
from graphfence.distributed.launch.interrupts import second_signal_exits
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import is_first_rank, is_rank
from graphfence.errors import InputError

if TYPE_CHECKING:
    from graphfence.inference.engine.engine import Engine
    from graphfence.inference.engine.generation import Generation
    from graphfence.inference.engine.model import RequestBuilder

log = logging.getLogger(__name__)
_NEW_TOKENS, _NEW_TOKENS_WITH_REASONING = 1024, 8192
_HELP = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends."
_HELP_IN_A_JOB = "/clear starts anew, and /exit, Ctrl-D or Ctrl-C ends."


@with_groups
def chat(model_flags: ModelFlags, setting_flags: SettingFlags) -> None:
    """Hold a conversation with a model in the terminal."""
    from graphfence.inference.engine.model import RequestBuilder
    from graphfence.inference.text.formats.detect import chat_format

    with second_signal_exits(), progress():
        settings, model = setting_flags.settings(), model_flags.open()
        if not is_first_rank():
            return model.follow()
        reasons = model.tokenizer is not None and chat_format(model.tokenizer).reasons
        if "max_new_tokens" not in model.checkpoint.generation:
            most = _NEW_TOKENS_WITH_REASONING if reasons else _NEW_TOKENS
            settings.setdefault("max_new_tokens", most)
        call = RequestBuilder(model, settings, setting_flags.system)
        # A template that is missing or fails is found before the weights load.
        call.request([{"role": "user", "content": "a"}])
        engine = model.start(leads=True)
    # Progress would land in the middle of the conversation, so from here on only notes show.
    with second_signal_exits() as signals_handled, closing(engine), progress(__name__):
        _converse(engine, call, typed=sys.stdin.isatty(), after_turn=signals_handled)


def _converse(
    engine: "Engine", call: "RequestBuilder", typed: bool, after_turn: Callable[[], None]
) -> None:
    """`typed` says that a person is typing, and so can go on after an error or Ctrl-C."""
    messages: list[dict[str, str]] = []
    for turn in _turns(typed):
        if turn.strip() == "/clear":
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            answer = _answer(engine, call, asked, typed)
        except InputError as error:
            if not typed:
                raise
            print(f"error: {error}\nThat turn is left out; /clear starts anew.", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": answer}] if answer else messages
        after_turn()


def _turns(typed: bool) -> Iterator[str]:
    if typed:
        # Importing it gives `input` line editing and a history.
        with suppress(ImportError):
            import readline  # noqa: F401
        print(_HELP_IN_A_JOB if is_rank() else _HELP, file=sys.stderr)
    while True:
        try:
            turn = input("> " if typed else "").removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            print(end="\n" if typed else "")
            return
        except UnicodeDecodeError as error:
            raise InputError(f"standard input is not {error.encoding}") from None
        if turn.strip() == "/exit":
            return
        if turn.strip():
            yield turn


def _answer(
    engine: "Engine", call: "RequestBuilder", messages: list[dict[str, str]], typed: bool
) -> str:
    """Prints the answer and returns its content. After Ctrl-C that is as much as had come."""
    generation = call.model.begin(call.request(messages), splits=True)
    try:
        engine.submit(generation)
        print_pieces(_content(engine, generation))
    except KeyboardInterrupt:
        # torchrun takes Ctrl-C for the end of its job, and kills a rank that goes on.
        if not typed or is_rank():
            raise
        engine.cancel(generation)
    if generation.finish_reason == "length":
        log.warning("the answer was cut at %d tokens", len(generation.token_ids))
    return generation.text


def _content(engine: "Engine", generation: "Generation") -> Iterator[str]:
    """Yields the content as it comes, and prints the reasoning on standard error."""
    from graphfence.inference.text.events import ContentDelta, ReasoningDelta

    seen, done, is_reasoning = 0, False, False

    def has_news() -> bool:
        return generation.done or len(generation.events) > seen

    try:
        while not done:
            engine.run_until(has_news)
            done, new = generation.done, generation.events[seen:]
            seen += len(new)
            for event in new:
                if isinstance(event, ReasoningDelta):
                    is_reasoning = True
                    print(event.text, end="", file=sys.stderr, flush=True)
                elif isinstance(event, ContentDelta):
                    print(end="\n\n" * is_reasoning, file=sys.stderr)
                    is_reasoning = False
                    yield event.text
    finally:
        print(end="\n\n" * is_reasoning, file=sys.stderr)
    if generation.error is not None:
        raise generation.error
