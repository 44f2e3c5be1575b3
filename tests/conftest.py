import gc
import os
import shutil
import signal
from importlib.util import find_spec

import forkserver
import pytest
import triton_interpreter
from hypothesis import settings

from graphfence.distributed.launch.rank import lasting_imports

with lasting_imports():
    import torch

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Spares each process that compiles a probe of the CPU's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Where CI is set, PyTorch refuses a custom op that returns its input, as a faulty case does.
os.environ["TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING"] = "0"
if not torch.cuda.is_available():
    # Read when Triton is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        with lasting_imports():
            triton_interpreter.speed_up()
            triton_interpreter.check_bounds()
            triton_interpreter.keep_broadcast_masks_boolean()
    # The tests fill the cores, where OpenMP's threads spin for each other in every tiny kernel.
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", "1")))
    forkserver.install()
# Importing and compiling make millions of objects that live on.
gc.set_threshold(20_000)

# These start first, so that no worker is left alone with a long file at the end of the run.
LONGEST_FILES = (
    "inference/engine/test_rank_counts.py",
    "inference/engine/test_exact.py",
    "inference/kernels/test_quantized_targets.py",
    "test_installation.py",
    "selfcheck/test_dry_run.py",
    "checker/runs/test_command.py",
    "inference/engine/test_families.py",
    "checker/runs/test_mutants.py",
    "inference/kernels/test_targets.py",
    "inference/kernels/test_exact_products.py",
    "inference/server/test_command.py",
    "parity/test_models.py",
    "checker/runs/test_exec.py",
    "cli/test_parity.py",
    "inference/engine/test_llm.py",
    "backend/test_repairs.py",
    "test_manual.py",
    "backend/test_random_programs.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


def pytest_configure(config):
    # xdist would order the files by their number of tests.
    config.option.loadscopereorder = False


def pytest_collection_modifyitems(items):
    places = {f"tests/{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline)
