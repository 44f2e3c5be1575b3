"""A rank that `graphfence parity` started. Its argument is a file with the experiment."""

import pickle
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import job_store, lasting_imports, supervised

OUTCOME_KEY = "graphfence/parity/outcome"

if __name__ == "__main__":
    with supervised(), progress():
        with lasting_imports():
            from graphfence.distributed.launch.peers import meet
            from graphfence.parity.gathering import CODEC
            from graphfence.parity.models import compare_modes
            from graphfence.parity.trial import COMPILING_MODES

            file = Path(sys.argv[1])
            experiment = pickle.loads(file.read_bytes())
            # Remove the file once all ranks have read it, as a parent that is killed would not.
            meet().gather(b"")
            file.unlink(missing_ok=True)
            with suppress(OSError):
                file.parent.rmdir()
            if any(mode in COMPILING_MODES for mode in experiment.modes):
                import_module("graphfence.backend.compiler")
        job_store().set(OUTCOME_KEY, CODEC.dumps(compare_modes(experiment)))
