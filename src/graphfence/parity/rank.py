"""A rank that `graphfence parity` started."""

import pickle
from importlib import import_module

from graphfence.launch.progress import progress
from graphfence.launch.rank import job_store, lasting_imports, supervised

TASK_KEY, OUTCOME_KEY = "graphfence/parity/task", "graphfence/parity/outcome"

if __name__ == "__main__":
    with supervised(), progress():
        with lasting_imports():
            from graphfence.parity.models import compare_modes
            from graphfence.parity.trial import COMPILING_MODES

            store = job_store()
            experiment = pickle.loads(store.get(TASK_KEY))
            if any(mode in COMPILING_MODES for mode in experiment.modes):
                import_module("graphfence.backend.compiler")
        store.set(OUTCOME_KEY, pickle.dumps(compare_modes(experiment)))  # type: ignore[arg-type]
