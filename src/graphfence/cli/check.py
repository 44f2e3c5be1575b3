"""`graphfence check`."""

import json as jsonlib
import math
import os
import re
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfence.checker.analysis.findings import RULES
from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import counted
from graphfence.checker.report.baseline import Baseline, entries_of, read_baseline, render_baseline
from graphfence.checker.report.fields import json_fields
from graphfence.checker.report.sarif import sarif_fields
from graphfence.checker.report.text import render_text
from graphfence.checker.runs.ending import Ending, Interrupted, stopped_by
from graphfence.checker.runs.settings import Settings
from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text, refuse_overwrites, writable
from graphfence.distributed.launch.program import files_named_by, runnable
from graphfence.distributed.launch.rank import is_rank, lasting_imports
from graphfence.errors import InputError, one_line


def _file(help: str) -> Any:
    return typer.Option(dir_okay=False, callback=writable, help=help)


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
    any_command: Annotated[
        bool,
        typer.Option("--exec", help="SCRIPT is any command: check the Python processes it starts."),
    ] = False,
    html: Annotated[Path | None, _file("Also write a timeline to this page.")] = None,
    json: JsonOption = None,
    sarif: Annotated[Path | None, _file("Also write the findings as SARIF 2.1.0.")] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(help="Accept the findings in this file, and fail only on new ones."),
    ] = None,
    write_baseline: Annotated[
        Path | None, _file("Write this run's findings as a baseline.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE", help="Do not report a rule. May be repeated."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Stop after S seconds, and report.")
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(metavar="A:B", help="Check only optimizer steps A to B - 1, counted from 0."),
    ] = None,
    replicas: Annotated[
        bool,
        typer.Option("--replicas", help="Compare replicas at every step, not only the first 3."),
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
    if any_command and (model or ranks or module):
        raise InputError("--exec runs its command as it is: leave out --ranks, -m and --model")
    if model and (steps or (dry_run and timeout)):
        raise InputError("--steps does not go with --model, nor --timeout with --dry-run")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"--timeout {timeout:g}: give a number of seconds above 0")
    if baseline and write_baseline:
        raise InputError("give --write-baseline to accept findings, or --baseline to check them")
    known = read_baseline(Path(os.path.expanduser(baseline))) if baseline else Baseline()
    # Read now, so that a file that is no baseline is refused, and not overwritten.
    is_there = write_baseline and write_baseline.is_file() and write_baseline.stat().st_size
    before = read_baseline(write_baseline) if write_baseline and is_there else Baseline()
    settings = Settings(
        replicas=replicas,
        strict=strict,
        ignored=_rules(ignore or []),
        steps=_steps(steps),
        timeout=timeout,
        known=tuple(known.entries),
        baseline_version=known.version,
        writes_baseline=write_baseline is not None,
    )
    arguments = runnable(program, module) if program and not any_command else program or []
    refuse_overwrites(
        {"--html": html, "--json": json, "--sarif": sarif, "--write-baseline": write_baseline},
        {
            "the program or one of its arguments": files_named_by(arguments),
            "--baseline": [baseline],
            "a file of the model": _model_files(model) if model else [],
        },
    )
    ranks = ranks or (int(os.environ["WORLD_SIZE"]) if is_rank() else 2)

    def run() -> Report:
        if any_command:
            from graphfence.checker.runs.command import check_command

            try:
                return check_command(arguments, settings=settings)
            finally:
                # A cluster may have set it for the command. This process is no rank, and reports.
                os.environ.pop("RANK", None)
        if model is None:
            with lasting_imports():
                from graphfence.checker.runs.job import check_program

            return check_program(arguments, ranks, settings=settings)
        from graphfence.selfcheck.model import check_model

        return check_model(
            model,
            ranks,
            dry_run=dry_run,
            mode=mode,
            device=device,
            dtype=dtype,
            collectives=collectives,
            settings=settings,
        )

    report, signalled = _outcome(run, ranks)
    text, code = render_text(report), report.exit_code
    # A run that did not get to its end has not shown that the other findings are gone.
    kept = before if report.incomplete else Baseline()
    entries = {**kept.entries, **entries_of(report)}
    if write_baseline:
        text += f"\nthe baseline {write_baseline} gets {counted(len(entries), 'finding')}"
        code = 3 if report.incomplete else 0
    with Ending(timeout=None):
        deliver(
            text,
            (json, lambda: json_text(json_fields(report))),
            (sarif, lambda: jsonlib.dumps(sarif_fields(report), indent=2) + "\n"),
            (write_baseline, partial(render_baseline, entries, kept.version)),
            (html, partial(_page, report)),
        )
    raise typer.Exit(128 + signalled if signalled else code)


def _model_files(model: str) -> list[Path]:
    from graphfence.inference.checkpoints.files import local_paths

    return local_paths(model)


def _outcome(run: Callable[[], Report], ranks: int) -> tuple[Report, int]:
    """The report, and the signal that ended the run, if one did."""
    try:
        return run(), 0
    except Interrupted as interruption:
        return interruption.report, interruption.number
    except (KeyboardInterrupt, SystemExit) as early:
        # Before any rank had started.
        number = signal.SIGINT if isinstance(early, KeyboardInterrupt) else signal.SIGTERM
        return Report(ranks, incomplete=(stopped_by(number),)), number


def _rules(given: list[str]) -> tuple[str, ...]:
    rules = tuple(rule for each in given for rule in each.replace(",", " ").split())
    if unknown := [rule for rule in rules if rule not in RULES]:
        raise InputError(f"--ignore {one_line(unknown[0])}: the rules are {', '.join(RULES)}")
    return rules


def _steps(given: str | None) -> tuple[int, int | None]:
    if given is None:
        return 0, None
    if match := re.fullmatch(r"\s*(\d{0,18})\s*:\s*(\d{0,18})\s*", given):
        first, stop = int(match[1] or 0), int(match[2]) if match[2] else None
        if stop is None or first < stop:
            return first, stop
    raise InputError(
        f"--steps {one_line(given)}: give A:B with A below B, such as 10:12 for steps 10 and 11"
    )


def _page(report: Report) -> str:
    from graphfence.checker.report.html import render_html

    return render_html(report)
