"""Long-lived ranks that run functions of the test files, so that many tests share one start."""

import atexit
import faulthandler
import functools
import gc
import importlib.util
import inspect
import itertools
import os
import pickle
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest

from graphfence.distributed.launch.rank import job_store, lasting_imports, share_gpus, supervised

with lasting_imports():
    import torch
    import torch.distributed as dist

    from graphfence.distributed.launch.ranks import Ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_pools = {}


@functools.cache
def _private():
    """Pickles go through this folder: any local user can write to the store."""
    return tempfile.TemporaryDirectory(prefix="graphfence-pool-")


def on_ranks(function, *args, ranks=2, device="cpu"):
    """Calls a top-level `function(*args)` on every rank, and returns the ranks' results."""
    if (ranks, device) not in _pools:
        folder = Path(tempfile.mkdtemp(dir=_private().name))
        pool = Ranks([__file__, device, str(folder)], ranks)
        _pools[ranks, device] = pool, folder
        atexit.register(pool.stop)
    pool, folder = _pools[ranks, device]
    try:
        turn = pool.store.add("turns", 1)
        call = (inspect.getfile(inspect.unwrap(function)), function.__name__, args)
        (folder / "call").write_bytes(pickle.dumps(call))
        pool.store.set(f"call/{turn}", "")
        while not pool.store.check([f"result/{turn}/{rank}" for rank in range(ranks)]):
            if failure := pool.first_failure():
                raise failure.error()
            time.sleep(0.01)
    except BaseException:
        del _pools[ranks, device]
        pool.stop()
        raise
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(ranks)]


@functools.cache
def _load(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with lasting_imports():
        spec.loader.exec_module(module)
    return module


def _serve(device, folder):
    faulthandler.enable()
    # For the processes that a test starts from a rank.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if device == "cuda":
        share_gpus()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    gc.set_threshold(20_000)
    store = job_store()
    for turn in itertools.count(1):
        # Not by polling: a dozen idle ranks would take a share of the cores.
        store.wait([f"call/{turn}"], timedelta(days=1))
        file, name, args = pickle.loads((folder / "call").read_bytes())
        result = getattr(_load(file), name)(*args)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()
        (folder / str(dist.get_rank())).write_bytes(pickle.dumps(result))
        store.set(f"result/{turn}/{dist.get_rank()}", "")


if __name__ == "__main__":
    with supervised():
        _serve(sys.argv[1], Path(sys.argv[2]))
