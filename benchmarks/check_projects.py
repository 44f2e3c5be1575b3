"""Runs the unmodified distributed tests of two public projects on 2 Gloo ranks, through --exec.

    pip install accelerate==1.16.0 pytorch-ignite==0.5.5 pytest pytest-xdist scikit-learn dill
    pip download --no-deps --no-binary :all: accelerate==1.16.0 pytorch-ignite==0.5.5
    python benchmarks/check_projects.py FOLDER [--unchecked]

FOLDER is one of the two source distributions, unpacked. accelerate's tests fork their ranks.
Ignite's run in two workers of pytest-xdist, which make a new group for each test, and in ranks that
they spawn or start with torchrun.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ACCELERATE = [f"tests/test_{name}.py" for name in ("cpu", "scheduler", "grad_sync", "metrics")]
METRICS = ("accuracy", "loss", "confusion_matrix", "running_average", "epoch_metric", "metric")
IGNITE = [
    *("--dist=each", "--tx", "2*popen", "-m", "distributed", "-k", "gloo"),
    *("tests/ignite/distributed", "tests/ignite/engine"),
    "tests/ignite/handlers/test_checkpoint.py",
    *(f"tests/ignite/metrics/test_{name}.py" for name in METRICS),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unchecked", action="store_true")
    arguments = parser.parse_args()
    is_ignite = (arguments.folder / "ignite").is_dir()
    command = [sys.executable, "-m", "pytest", "-q", *(IGNITE if is_ignite else ACCELERATE)]
    if not arguments.unchecked:
        command = [sys.executable, "-m", "graphfence", "check", "--exec", *command]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **({"WORLD_SIZE": "2"} if is_ignite else {})}
    start = time.monotonic()
    code = subprocess.run(command, cwd=arguments.folder, env=env).returncode
    print(f"exit code {code} after {time.monotonic() - start:.0f} s")
