"""`graphfence serve`."""

import sys
from typing import Annotated

import typer

from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import is_first_rank
from graphfence.errors import InputError


@with_groups
def serve(
    model: ModelFlags,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="GRAPHFENCE_API_KEY", help="What clients must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients call the model. Default: MODEL.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, max=2**20, help="The most sequences, running or waiting.")
    ] = 4096,
) -> None:
    """Serve a model over OpenAI's protocol."""
    from graphfence.inference.engine.generation_config import note_unapplied
    from graphfence.inference.engine.start import start_engine
    from graphfence.inference.server import run
    from graphfence.inference.server.served import served_model

    if api_key is not None and not (api_key.strip() and api_key.isascii()):
        raise InputError("the API key is empty, or is not ASCII: choose another")
    with progress():
        if not is_first_rank():
            model.open().follow()
            return
        listener = run.listen(host, port, api_key is not None)
        opened = model.open()
        checkpoint, name = opened.checkpoint, served_model_name or model.model
        served = served_model(checkpoint, opened.tokenizer, name)
        note_unapplied(checkpoint)
        server = run.Server(served, listener, api_key, max_queue)
        run.serve(
            server,
            lambda: start_engine(checkpoint, opened.options, opened.ranks, serving=True),
            lambda: print(f"serving {name} at {server.url}/v1", file=sys.stderr, flush=True),
        )
