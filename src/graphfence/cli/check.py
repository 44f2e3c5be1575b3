"""`graphfence check`."""

import os
import signal
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.text import render_text
from graphfence.checker.runs.settings import Settings
from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text, writable
from graphfence.errors import InputError
from graphfence.launch.rank import is_rank


def check(
    program: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGS]...", help="The program to check.")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, help="Local ranks to start. Default: 2, or torchrun's.")
    ] = None,
    module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(dir_okay=False, callback=writable, help="Also write a timeline to this page."),
    ] = None,
    json: JsonOption = None,
    replicas: Annotated[
        bool, typer.Option("--replicas", help="Also find parameters that drift apart on the ranks.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    model: Annotated[
        str | None, typer.Option(help="Check graphfence's own runtime on this model instead.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="With --model: use no weights, GPU or processes.")
    ] = False,
    mode: shared.ModeOption = None,
    device: shared.DeviceOption = None,
    dtype: shared.DtypeOption = None,
    collectives: shared.CollectivesOption = "auto",
) -> None:
    """Run a program on several ranks, and report its collective races and mismatches."""
    if (model is None) == (not program):
        raise InputError("give either a script to check, or --model MODEL")
    if program and (dry_run or mode or device or dtype or collectives != "auto"):
        raise InputError(
            "--dry-run, --mode, --device, --dtype and --collectives go with --model, not a script"
        )
    arguments = _runnable(program, module) if program else []
    ranks = ranks or (int(os.environ["WORLD_SIZE"]) if is_rank() else 2)

    from graphfence.checker.runs.job import Interrupted, check_program

    try:
        if model is None:
            report = check_program(arguments, ranks, settings=Settings(replicas, strict))
        else:
            from graphfence.selfcheck.model import check_model

            report = check_model(
                model,
                ranks,
                dry_run=dry_run,
                mode=mode,
                device=device,
                dtype=dtype,
                collectives=collectives,
            )
    except Interrupted as interruption:
        _show(interruption.report, html, json)
        raise typer.Exit(128 + signal.SIGINT) from None
    _show(report, html, json)
    raise typer.Exit(report.exit_code)


def _runnable(program: list[str], module: bool) -> list[str]:
    """Refuses what Python could not run, before any rank is started."""
    name = program[0]
    if module:
        package = name.partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise InputError(f"there is no module named {name!r}")
        return ["-m", *program]
    try:
        compile(Path(name).read_bytes(), name, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"cannot read the script {name}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not a Python program: {error}") from None
    return program


def _show(report: Report, html: Path | None, json: Path | None) -> None:
    def page() -> str:
        from graphfence.checker.report.html import render_html

        return render_html(report)

    deliver(render_text(report), (json, lambda: json_text(json_fields(report))), (html, page))
