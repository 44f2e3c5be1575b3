"""Runs the unmodified distributed tests of two public projects on 2 Gloo ranks, through --exec.

    pip install accelerate==1.16.0 pytorch-ignite==0.5.5 pytest pytest-xdist scikit-learn dill
    pip download --no-deps --no-binary :all: accelerate==1.16.0 pytorch-ignite==0.5.5
    python benchmarks/check_projects.py SUITE FOLDER [--unchecked]

FOLDER is the project's source distribution, unpacked. The ranks of `accelerate` are forks. Those of
`ignite` are two workers of pytest-xdist, which make a new group for each test. `ignite-launchers`
has the tests that spawn their ranks, or start torchrun.
"""

import argparse
import os
import subprocess
import sys
import time

METRICS = ("accuracy", "loss", "confusion_matrix", "running_average", "epoch_metric", "metric")
SUITES = {
    "accelerate": [
        f"tests/test_{name}.py" for name in ("cpu", "scheduler", "grad_sync", "metrics")
    ],
    "ignite": [
        *("--dist=each", "--tx", "2*popen", "-m", "distributed"),
        *("-k", "gloo and not spawn and not launch"),
        *("tests/ignite/distributed/utils/test_native.py", "tests/ignite/distributed/test_auto.py"),
        *("tests/ignite/engine", "tests/ignite/handlers/test_checkpoint.py"),
        *(f"tests/ignite/metrics/test_{name}.py" for name in METRICS),
    ],
    "ignite-launchers": ["-k", "gloo and not FILE", "tests/ignite/distributed/test_launcher.py"],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("folder")
    parser.add_argument("--unchecked", action="store_true")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "pytest", "-q", *SUITES[arguments.suite]]
    if not arguments.unchecked:
        command = [sys.executable, "-m", "graphfence", "check", "--exec", *command]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if arguments.suite == "ignite":
        env["WORLD_SIZE"] = "2"
    start = time.monotonic()
    code = subprocess.run(command, cwd=arguments.folder, env=env).returncode
    print(f"exit code {code} after {time.monotonic() - start:.0f} s")
