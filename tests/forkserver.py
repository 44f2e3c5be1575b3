"""Starts the tests' Python processes by forking one that has already imported PyTorch.

Importing PyTorch, Inductor and transformers costs a process up to five seconds, and most of our
processes do little else. After `install`, `subprocess.Popen` forks the programs in `_PROGRAMS`
from a server. Such a process is a real child of its caller, with its own arguments, environment,
folder and standard streams. Unlike a fresh interpreter, it shares its hash seed with the others and
skips the teardown of modules at exit.

These still get a fresh interpreter: every other program, including the checker's processes, which
depend on when torch is imported; a process whose environment would change an import; and all
processes on a machine with a GPU, or with GRAPHFENCE_TEST_FORKSERVER=0.
"""

import atexit
import ctypes
import gc
import io
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import triton_interpreter

_PRELOADED = (
    "torch._inductor.compile_fx",
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "fastapi",
    "typer",
    "uvicorn",
)
# These start ranks, so each gets a server of its own to fork them from.
_LAUNCHERS = r"-m graphfence (serve|generate|chat|bench|parity) |-m torch\.distributed\.run "
_RANKS = r"-m graphfence\.(inference\.workers\.worker|parity\.rank) |\S*/rank_pool\.py "
# A program given with -c asks for it in its first line.
_PROGRAMS = re.compile(rf"{_LAUNCHERS}|{_RANKS}|-c \s*# May be forked\.")
_READ_AT_IMPORT = re.compile(
    r"(TORCH|PYTORCH|TRITON|OMP|MKL|CUDA|HF|TRANSFORMERS|PYTHON|L[CD]_|LANG)"
)
_EXCEPT = re.compile(
    r"TORCHELASTIC_|TORCH_NCCL_|TORCH_CPP_LOG_LEVEL|(TORCHINDUCTOR|TRITON)_CACHE_DIR"
)
_PR_SET_CHILD_SUBREAPER = 36
_MAX_REQUEST_BYTES = 1 << 17
_fork_exec = subprocess._fork_exec


def install():
    if sys.platform == "linux" and os.environ.get("GRAPHFENCE_TEST_FORKSERVER") != "0":
        subprocess._fork_exec = _Client().fork_exec


def _import_settings(env):
    return {k: v for k, v in env.items() if _READ_AT_IMPORT.match(k) and not _EXCEPT.match(k)}


class _Client:
    """Talks to a server that is a child of this process, and starts it on first use."""

    def __init__(self, connection=None, env=None):
        self._connection, self._env = connection, env or dict(os.environ)
        self._pid, self._lock = os.getpid(), threading.Lock()

    def fork_exec(self, *parameters):
        """Takes the place of `_posixsubprocess.fork_exec`, and returns a process id."""
        words, _, _, kept_fds, cwd, env_list, stdin, _, _, stdout, _, stderr = parameters[:12]
        new_session, process_group, preexec = parameters[15], parameters[16], parameters[21]
        program, *words = map(os.fsdecode, words)
        flags = [words.pop(0) for flag in ("-u", "-P") if words[:1] == [flag]]
        env = dict(os.environ)
        if env_list is not None:
            env = dict(os.fsdecode(entry).split("=", 1) for entry in env_list)
        if not (
            program == sys.executable
            and _PROGRAMS.match(" ".join([*words, ""]))
            and _import_settings(env) == _import_settings(self._env)
            # One descriptor is always kept, for the errors of exec.
            and (len(kept_fds), process_group, preexec, os.getpid()) == (1, -1, None, self._pid)
        ):
            return _fork_exec(*parameters)
        request = {"words": words, "flags": flags, "env": env, "new_session": new_session}
        request |= {"cwd": os.path.abspath(os.fsdecode(cwd or ".")), "parent": self._pid}
        streams = [own if fd == -1 else fd for own, fd in enumerate((stdin, stdout, stderr))]
        with self._lock:
            return self._request(json.dumps(request).encode(), streams)

    def _request(self, request, streams):
        if self._connection is None:
            self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, __file__, str(theirs.fileno())]
                # The padding makes room for `_show_environment`.
                env = {**self._env, "PADDING": " " * (1 << 15)}
                self._server = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, env=env, pass_fds=[theirs.fileno()]
                )
        # The server forks twice, and the kernel gives the orphan to the nearest subreaper.
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            socket.send_fds(self._connection, [request], streams)
            return int(self._connection.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _serve(connection):
    """Returns only in a forked process, with its request. The server ends when its client does."""
    while True:
        message, streams, _, _ = socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            request = json.loads(message)
            while os.getppid() == middle:
                time.sleep(0.001)
            if request["new_session"]:
                os.setsid()
            connection.send(b"%d" % os.getpid())
            connection.close()
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
                os.close(fd)
            return request
        os.waitpid(middle, 0)
        for fd in streams:
            os.close(fd)


def _become(request):
    """Gives this process the state that a fresh interpreter would have."""
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    _show_environment()
    tempfile.tempdir = None
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    unbuffered = "-u" in request["flags"] or bool(os.environ.get("PYTHONUNBUFFERED"))
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old, direct = getattr(sys, name), unbuffered and fd > 0
        raw = open(fd, "wb" if fd else "rb", 0 if direct else -1, closefd=False)  # noqa: SIM115
        by_line = fd == 2 or raw.isatty()
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", by_line, direct)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _show_environment():
    """/proc/PID/environ, where the tests look for a rank's number, is a region of our memory."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
    entries = b"".join(b"%s=%s\0" % entry for entry in os.environb.items())
    ctypes.memmove(start, entries.ljust(end - start, b"\0"), end - start)


def _run(request):
    """Runs the program as `python` would, and returns its exit code."""
    first, *rest = request["words"]
    del sys.path[0]
    if "-P" not in request["flags"]:
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(first)))
    try:
        if first == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            sys.argv = ["-c", *rest[1:]]
            exec(rest[0], {"__name__": "__main__"})
        else:
            sys.argv = [first, *rest]
            runpy.run_path(first, run_name="__main__")
    except SystemExit as request_to_exit:
        if not isinstance(request_to_exit.code, int | None):
            raise
        return request_to_exit.code or 0
    return 0


def _main(connection):
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    if find_spec("triton"):
        triton_interpreter.speed_up()
    gc.freeze()
    gc.enable()
    request = _serve(connection)
    # A launcher's server has to be its child, and is forked before the launcher runs.
    while re.match(_LAUNCHERS, " ".join([*request["words"], ""])):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            subprocess._fork_exec = _Client(ours, request["env"]).fork_exec
            break
        ours.close()
        # Whoever reads the launcher's output must not have to wait for this server.
        with open(os.devnull, "r+b") as nothing:
            for fd in range(3):
                os.dup2(nothing.fileno(), fd)
        request = _serve(theirs)
    _become(request)
    code = _run(request)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])))
