"""One rank of a script under `graphfence parity`. Its arguments are FOLDER SCRIPT [ARGS].

The rank is instrumented when the script imports torch, so that environment variables which the
script sets before then have their usual effect.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from graphfence.distributed.launch.exiting import before_exit
from graphfence.distributed.launch.importing import when_imported
from graphfence.distributed.launch.program import run_program
from graphfence.distributed.launch.rank import lasting_imports, share_gpus, supervised
from graphfence.parity.scripts.plan import PLANS


def main() -> dict[str, object]:
    folder, program = Path(sys.argv[1]), sys.argv[2:]
    plan = PLANS.loads((folder / "plan").read_text())
    rank = int(os.environ["RANK"])
    # The script may point these at a store of its own, and its errors go to the parent's.
    address = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
    endings: list[Callable[[], None]] = []

    def install() -> None:
        with lasting_imports():
            from graphfence.distributed.launch.own_launch import refuse_own_ranks, serve_own_ports
            from graphfence.parity.scripts.instrument import instrument

        share_gpus()
        serve_own_ports(int(address["MASTER_PORT"]))
        refuse_own_ranks()
        endings.append(instrument(plan, folder, rank))

    def finish(error: str = "") -> None:
        if endings and not error:
            endings.pop()()

    # The script runs many times, so what it prints is kept, and shown only if it fails.
    with open(folder / f"{rank}.log", "wb") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    before_exit(finish)
    with supervised(), when_imported("torch", install):
        try:
            script_globals = run_program(program)
        except BaseException as error:
            os.environ.update(address)
            if isinstance(error, SystemExit) and not error.code:
                finish()
            endings.clear()
            raise
        finish()
    return script_globals


if __name__ == "__main__":
    # The script's globals live until the interpreter shuts down, as they would without us.
    _globals = main()
