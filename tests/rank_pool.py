"""Long-lived ranks that run functions of the test files, so that many tests share one start."""

import atexit
import functools
import importlib.util
import inspect
import os
import pickle
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from graphfence.launch.rank import job_store, share_gpus, supervised
from graphfence.launch.ranks import Ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_pools = {}


def on_ranks(function, *args, ranks=2, device="cpu"):
    """Calls a top-level `function(*args)` on every rank, and returns the ranks' results."""
    if (ranks, device) not in _pools:
        path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        _pools[ranks, device] = Ranks([__file__, device], ranks, {"PYTHONPATH": path})
        atexit.register(_pools[ranks, device].stop)
    pool = _pools[ranks, device]
    try:
        turn = pool.store.add("turns", 1)
        call = (inspect.getfile(inspect.unwrap(function)), function.__name__, args)
        pool.store.set(f"call/{turn}", pickle.dumps(call))
        keys = [f"result/{turn}/{rank}" for rank in range(ranks)]
        while not pool.store.check(keys):
            if failure := pool.first_failure():
                raise failure.error()
            time.sleep(0.02)
    except BaseException:
        _pools.pop((ranks, device)).stop()
        raise
    return [pickle.loads(pool.store.get(key)) for key in keys]


@functools.cache
def _load(file):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _serve(device):
    if device == "cuda":
        share_gpus()
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    store, turn = job_store(), 1
    while True:
        if not store.check([f"call/{turn}"]):
            time.sleep(0.05)
            continue
        file, name, args = pickle.loads(store.get(f"call/{turn}"))
        result = getattr(_load(file), name)(*args)
        torch.compiler.reset()
        store.set(f"result/{turn}/{dist.get_rank()}", pickle.dumps(result))
        turn += 1


if __name__ == "__main__":
    with supervised():
        _serve(sys.argv[1])
