"""The `graphfence` command. Commands import torch only when they run, so --help is instant."""

import os
import signal
import sys
import time

import typer

from graphfence.cli import bench, chat, check, env, generate, parity, serve
from graphfence.errors import GraphfenceError, InputError

_DEFER_SECONDS = 8

app = typer.Typer(
    help="Tensor-parallel inference that gives eager's answer, and a checker for collective races.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command(cls=parity.ParityCommand)(parity.parity)
# What follows the script's name belongs to the script.
app.command(context_settings={"allow_interspersed_args": False})(check.check)
app.command()(bench.bench)
app.command()(env.env)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="graphfence")
    except GraphfenceError as error:
        if isinstance(error, InputError) and os.environ.get("LOCAL_RANK", "0") != "0":
            # A host's first rank most likely meets the same input. torchrun ends us when it has
            # spoken, and would end it unheard if we left first.
            time.sleep(_DEFER_SECONDS)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception:
        # Python's own exit code for a crash is 1, which here means findings.
        sys.excepthook(*sys.exc_info())
        sys.exit(GraphfenceError.exit_code)
