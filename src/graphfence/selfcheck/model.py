"""`graphfence check --model`: the checker on graphfence's own runtime."""

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.runs.job import check_program
from graphfence.checker.runs.settings import DEFAULTS, Settings
from graphfence.distributed.launch.progress import progress
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.engine.start import resolve_ranks
from graphfence.inference.runtime.options import CAPTURING_MODES, resolve_options


def check_model(
    model: str,
    ranks: int,
    *,
    dry_run: bool,
    mode: str | None,
    device: str | None,
    dtype: str | None,
    collectives: str = "auto",
    settings: Settings = DEFAULTS,
) -> Report:
    with progress():
        checkpoint = open_checkpoint(model)
        if dry_run:
            from graphfence.selfcheck.dry_run import check_dry

            if device == "cuda" or collectives != "auto" or mode in CAPTURING_MODES:
                raise InputError(
                    "a dry run checks the CPU schedule of modes eager and compile: "
                    "leave out --dry-run to check a GPU's modes and collectives"
                )
            device = device or "cpu"
            dtype = dtype or ("float16" if checkpoint.dtype == "float16" else "bfloat16")
            options = resolve_options(mode or "compile", device, dtype)
            return settings.judge(check_dry(checkpoint, ranks, options))
        options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype)
        if resolve_ranks(checkpoint, ranks) == 1 and options.device == "cpu":
            raise InputError("one rank on a CPU has no collective to check: use --ranks 2 or more")
        # Downloads once, here, and refuses a broken checkpoint before any rank starts.
        find_weights(checkpoint)
    how = (options.mode, options.device, options.dtype, options.collectives)
    program = ["-m", "graphfence.selfcheck.program", model, *how]
    return check_program(program, ranks, settings=settings)
