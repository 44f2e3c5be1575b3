"""PyTorch's real trace, fired as its CUDA allocator fires it, which needs no GPU."""

import _thread
import builtins
import ctypes
import faulthandler
import gc
import os
import pickle
import queue
import subprocess
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch.cuda import _gpu_trace

from graphfence.compat import cuda_trace
from graphfence.compat.cuda_trace import gpu_trace

ALLOCATOR = """
#include <c10/core/impl/GPUTrace.h>
extern "C" void release(void* block) {
  if (auto* trace = c10::impl::GPUTrace::get_trace()) {
    (*trace)->trace_gpu_event_creation(c10::kCUDA, 1);
    (*trace)->trace_gpu_memory_deallocation(c10::kCUDA, (uintptr_t)block);
  }
}
"""


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """Makes an object whose release is traced."""
    home, library = Path(torch.__file__).parent, tmp_path_factory.mktemp("trace") / "allocator.so"
    build = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-o", library]
    subprocess.run(
        [*build, "-xc++", "-", f"-L{home}/lib", "-lc10"], input=ALLOCATOR, text=True, check=True
    )
    release = ctypes.CDLL(library).release
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return lambda: capsule(("PyCapsule_New", ctypes.pythonapi))(1, None, release)


def fail(kind):
    # A lookup that misses this cache is one more way to lose an exception.
    sys._clear_type_cache()
    raise kind("the program's own")


def test_every_registry_is_known():
    fired = {name for name, value in vars(_gpu_trace).items() if hasattr(value, "callback_list")}
    assert fired == set(cuda_trace._REGISTRIES.values())


@pytest.mark.parametrize("kind", [ValueError, StopIteration, KeyboardInterrupt])
def test_an_exception_survives_what_its_unwinding_frees(block, capfd, kind):
    freed = []
    with gpu_trace(deallocate=freed.append), pytest.raises(kind, match="own") as caught:
        print(block(), block(), fail(kind))
    assert len(freed) == 2 and capfd.readouterr().err == ""
    frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert frames == ["test_an_exception_survives_what_its_unwinding_frees", "fail"]


def test_it_survives_in_a_script_whose_builtins_are_a_module(block):
    script = {"__builtins__": builtins, "block": block, "fail": fail}
    with gpu_trace(), pytest.raises(ValueError, match="own"):
        exec("print(block(), fail(ValueError))", script)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="a limit that the manual states")
def test_it_survives_on_a_thread_with_no_python_frame_as_autograds_are(block, monkeypatch):
    ended = queue.SimpleQueue()
    monkeypatch.setattr(sys, "unraisablehook", lambda ending: ended.put(ending.exc_type))
    with gpu_trace():
        _thread.start_new_thread(next, (map(print, iter(block, None), map(fail, [ValueError])),))
        assert ended.get(timeout=60) is ValueError


def test_it_keeps_its_cause_and_context(block):
    def chained():
        try:
            fail(KeyError)
        except KeyError:
            raise ValueError from OSError()

    with gpu_trace(), pytest.raises(ValueError) as caught:
        try:
            fail(IndexError)
        except IndexError:
            print(block(), chained())
    assert isinstance(caught.value.__cause__, OSError)
    assert isinstance(caught.value.__context__, KeyError)


def test_it_survives_a_callback_that_frees_more(block):
    held, freed = [], []

    def free_more(address):
        held.clear()
        freed.append(address)

    with gpu_trace(deallocate=free_more), pytest.raises(ValueError, match="own"):
        held.append(block())
        print(block(), fail(ValueError))
    assert len(freed) == 2


def test_it_survives_a_collection_that_is_due(block):
    before = gc.get_threshold()
    gc.set_threshold(1)
    try:
        with gpu_trace():
            for _ in range(200):
                with pytest.raises(ValueError, match="own"):
                    print(block(), fail(ValueError))
    finally:
        gc.set_threshold(*before)


@pytest.mark.parametrize("watch", [sys.setprofile, sys.settrace])
def test_it_survives_a_profiler_or_debugger_which_sees_each_call_return(block, watch):
    events = []

    def note(frame, event, _):
        if frame.f_code.co_name == "set_aside":
            events.append(event)
        return note

    with gpu_trace():
        watch(note)
        try:
            for _ in range(20):
                with pytest.raises(ValueError, match="own"):
                    print(block(), fail(ValueError))
        finally:
            watch(None)
    assert events.count("call") == events.count("return") >= 40


def test_it_survives_pytorchs_profiler(block):
    with gpu_trace(), torch.profiler.profile(with_stack=True):
        for _ in range(20):
            with pytest.raises(ValueError, match="own"):
                print(block(), fail(ValueError))


def test_each_thread_gets_its_own_exception_back(block):
    def attempt(number):
        try:
            print(block(), {}[number])
        except KeyError as error:
            return error.args[0]

    with gpu_trace(deallocate=lambda _: Path().stat()), ThreadPoolExecutor(4) as threads:
        assert list(threads.map(attempt, range(400))) == list(range(400))


def test_nothing_holds_on_to_a_handled_exception(block):
    class Watched(Exception):
        pass

    with gpu_trace():
        try:
            print(block(), fail(Watched))
        except Watched as error:
            watch = weakref.ref(error)
        assert watch() is None


def test_the_trace_is_off_between_blocks(block, monkeypatch):
    freed, importer = [], builtins.__import__
    monkeypatch.setattr(_gpu_trace.MemoryDeallocationCallbacks, "callback_list", [freed.append])
    for count in (1, 2):
        with gpu_trace():
            block()
        block()
        assert len(freed) == count and builtins.__import__ is importer
        assert type(builtins) is ModuleType


def test_an_import_has_no_frame_of_ours_and_no_built_in_type_is_changed():
    with gpu_trace():
        assert not hasattr(ModuleType, "__import__")
        assert pickle.loads(pickle.dumps(builtins)) is builtins
        assert __import__("os.path", fromlist=["sep"]).__name__ == "posixpath"
        with pytest.raises(ModuleNotFoundError) as caught:
            import no_such_module  # noqa: F401
    assert len(traceback.extract_tb(caught.tb)) == 1


def test_without_it_pytorch_still_loses_the_exception(block, monkeypatch):
    """Once this fails on every supported PyTorch, unwinding.py can go."""
    monkeypatch.setattr(cuda_trace, "exceptions_kept", nullcontext)
    # In a child, because the interpreter may crash.
    if (child := os.fork()) == 0:
        faulthandler.disable()
        try:
            with gpu_trace():
                print(block(), fail(ValueError))
        finally:
            os._exit(0 if sys.exc_info()[0] is ValueError else 1)
    assert os.waitpid(child, 0)[1] != 0
