"""Lets `Ranks` fork its processes from one that has imported PyTorch, which saves seconds each."""

import multiprocessing
import os
import runpy
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from graphfence.distributed.launch import ranks
from graphfence.distributed.launch.rank import PARENT_VARIABLE

_CONTEXT = multiprocessing.get_context("forkserver")


def _as_python(arguments, env):
    os.setsid()
    os.environ.update({**env, PARENT_VARIABLE: str(os.getppid())})
    # As in a process of its own, a data loader forks its workers.
    multiprocessing.set_start_method("fork", force=True)
    module, *sys.argv[1:] = arguments[arguments.index("-m") + 1 :]
    runpy.run_module(module, run_name="__main__")


class _Forked:
    """Stands in for elastic's SubprocessHandler."""

    def __init__(self, _, arguments, env, *__):
        process = _CONTEXT.Process(target=_as_python, args=(arguments, env))
        process.start()
        self.proc = SimpleNamespace(pid=process.pid, wait=lambda: self._wait(process))

    @staticmethod
    def _wait(process):
        process.join()
        return process.exitcode

    def close(self, number):
        os.killpg(self.proc.pid, number)


@contextmanager
def forked_ranks(*preloaded):
    _CONTEXT.set_forkserver_preload(list(preloaded))
    with mock.patch.object(ranks, "SubprocessHandler", _Forked):
        yield
