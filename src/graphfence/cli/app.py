"""The `graphfence` command. Commands import torch only when they run, so --help is instant."""

import os
import signal
import sys
import time
from typing import Annotated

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


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"graphfence {metadata.version('graphfence')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="graphfence")
    except GraphfenceError as error:
        if isinstance(error, InputError) and os.environ.get("LOCAL_RANK", "0") != "0":
            # The host's first rank most likely has the same error, and should be the one to print
            # it. torchrun ends all ranks as soon as one exits, so the others wait.
            time.sleep(_DEFER_SECONDS)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception:
        # Python's own exit code for a crash is 1, which here means findings.
        sys.excepthook(*sys.exc_info())
        sys.exit(GraphfenceError.exit_code)
