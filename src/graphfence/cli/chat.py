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
    from graphfence.inference.text.formats.harmony import Channels, Harmony
    from graphfence.inference.text.tokenizer import Message

log = logging.getLogger(__name__)
_NEW_TOKENS, _NEW_TOKENS_WITH_REASONING = 1024, 8192
_HELP = "Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D ends."
_HELP_IN_A_JOB = "/clear starts anew, and /exit, Ctrl-D or Ctrl-C ends."


@with_groups
def chat(model_flags: ModelFlags, setting_flags: SettingFlags) -> None:
    """Hold a conversation with a model in the terminal."""
    from graphfence.inference.engine.model import RequestBuilder
    from graphfence.inference.text.formats.harmony import find_harmony

    with second_signal_exits(), progress():
        settings, model = setting_flags.settings(), model_flags.open()
        if not is_first_rank():
            return model.follow()
        harmony = find_harmony(model.tokenizer)
        if "max_new_tokens" not in model.checkpoint.generation:
            most = _NEW_TOKENS_WITH_REASONING if harmony else _NEW_TOKENS
            settings.setdefault("max_new_tokens", most)
        call = RequestBuilder(model, settings, setting_flags.system)
        # A template that is missing or fails is found before the weights load.
        call.request([{"role": "user", "content": "a"}])
        engine = model.start(leads=True)
    # Progress would land in the middle of the conversation, so from here on only notes show.
    with second_signal_exits() as signals_handled, closing(engine), progress(__name__):
        _converse(engine, call, harmony, sys.stdin.isatty(), after_turn=signals_handled)


def _converse(
    engine: "Engine",
    call: "RequestBuilder",
    harmony: "Harmony | None",
    typed: bool,
    after_turn: Callable[[], None],
) -> None:
    messages: list[Message] = []
    for turn in _turns(typed):
        if turn.strip() == "/clear":
            messages = []
            continue
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            answer = _answer(engine, call, harmony, asked, typed)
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
    engine: "Engine",
    call: "RequestBuilder",
    harmony: "Harmony | None",
    messages: list["Message"],
    typed: bool,
) -> str:
    """After Ctrl-C, as much as there is."""
    from graphfence.inference.engine.generation import Generation
    from graphfence.inference.engine.running import pieces
    from graphfence.inference.text.formats.harmony import Channels

    model, request, channels = call.model, call.request(messages), None
    if harmony is not None:
        request = harmony.request(request, bool(call.settings.get("ignore_eos")))
        channels = Channels(harmony, request.prompt)
    generation = Generation(request, model.tokenizer, model.checkpoint.spec.vocabulary, channels)
    try:
        engine.submit(generation)
        if channels is not None:
            _show_reasoning(engine, generation, channels)
        print_pieces(pieces(engine, generation))
    except KeyboardInterrupt:
        # torchrun takes Ctrl-C for the end of its job, and kills a rank that goes on.
        if not typed or is_rank():
            raise
        engine.cancel(generation)
    if generation.finish_reason == "length":
        log.warning("the answer was cut at %d tokens", len(generation.token_ids))
    return generation.text


def _show_reasoning(engine: "Engine", generation: "Generation", channels: "Channels") -> None:
    """On standard error, until the answer begins."""
    shown = 0

    def ready() -> bool:
        return generation.done or bool(generation.text) or len(channels.reasoning) > shown

    try:
        while not (generation.done or generation.text):
            engine.run_until(ready)
            print(channels.reasoning[shown:], end="", file=sys.stderr, flush=True)
            shown = len(channels.reasoning)
    finally:
        print(end="\n\n" if shown else "", file=sys.stderr)
