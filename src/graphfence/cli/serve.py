"""`graphfence serve`."""

import os
import sys
from typing import Annotated

import typer

from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.distributed.launch.interrupts import second_signal_exits
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import is_first_rank
from graphfence.errors import InputError

_KEY_VARIABLE = "GRAPHFENCE_API_KEY"


@with_groups
def serve(
    model: ModelFlags,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar=_KEY_VARIABLE, help="The key that clients must send.")
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Serve other machines without an API key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN",
            help="Let web pages from this origin, such as http://localhost:3000, use the server. "
            "It may be repeated.",
        ),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API. Default: MODEL.")
    ] = None,
    max_queue: Annotated[
        int,
        typer.Option(min=1, max=2**20, help="The most sequences that may be running or waiting."),
    ] = 4096,
) -> None:
    """Serve a model over OpenAI's and Anthropic's protocols."""
    from graphfence.inference.server.guards import Access, parse_origin

    access = Access(
        host=host,
        api_key=_checked_key(api_key),
        allow_anonymous=allow_anonymous,
        origins=tuple(map(parse_origin, allow_origin or ())),
    )

    from graphfence.inference.engine.generation_config import note_unapplied
    from graphfence.inference.engine.start import start_engine
    from graphfence.inference.server import run
    from graphfence.inference.server.served import served_model

    with second_signal_exits(), progress():
        if not is_first_rank():
            model.open().follow()
            return
        listener = run.listen(access, port)
        opened = model.open()
        checkpoint, name = opened.checkpoint, served_model_name or model.model
        served = served_model(checkpoint, opened.tokenizer, name)
        note_unapplied(checkpoint)
        server = run.Server(served, listener, access, max_queue)
        run.serve(
            server,
            lambda: start_engine(checkpoint, opened.options, opened.ranks, serving=True),
            lambda: print(f"serving {name} at {server.url}/v1", file=sys.stderr, flush=True),
        )


def _checked_key(api_key: str | None) -> str | None:
    # Typer reads an empty variable as unset, but that is how a missing secret arrives.
    if api_key is None and _KEY_VARIABLE in os.environ:
        raise InputError(f"{_KEY_VARIABLE} is empty: set it to a key, or unset it to have none")
    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        raise InputError("the API key is empty, or is not ASCII: choose another")
    return api_key
