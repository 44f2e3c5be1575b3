"""How a check reaches the processes that a program starts.

`sitecustomize` loads this file before graphfence can be imported, perhaps in another environment's
Python. So it imports only modules that every Python has loaded at start-up.
"""

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# The folder that the processes of a check share, and the log of the pytest run that they are in.
FOLDER_VARIABLE = "GRAPHFENCE_CHECK_FOLDER"
TESTS_VARIABLE = "GRAPHFENCE_CHECK_TESTS"
HERE = os.path.dirname(os.path.abspath(__file__))


def inherited(env: "Mapping[Any, Any]", folder: str) -> "dict[str, str]":
    """Returns `env` with the variables that make a new process part of the check."""
    ours = {name: os.environ[name] for name in (TESTS_VARIABLE,) if name in os.environ}
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    paths = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
    path = os.pathsep.join([HERE, *(each for each in paths if each != HERE)])
    return {**ours, FOLDER_VARIABLE: folder, **given, "PYTHONPATH": path}


def pass_on(module: "Any", folder: str) -> None:
    """Patches `subprocess` or `multiprocessing.util` so that every child joins the check.

    Inheritance is not enough: tests often give a child its own environment, or replace PYTHONPATH.
    """

    def popen(self: object, *args: "Any", env: "Any" = None, **kwargs: "Any") -> None:
        if len(args) <= 10:  # With more, env is among the positional arguments.
            needed = inherited(os.environ if env is None else env, folder)
            # None also passes on what native code has put in the environment.
            kwargs["env"] = None if env is None and needed == os.environ else needed
        original(self, *args, **kwargs)

    def spawn(*args: "Any") -> "Any":
        os.environ.update(inherited(os.environ, folder))
        return original(*args)

    if module.__name__ == "subprocess":
        original, module.Popen.__init__ = module.Popen.__init__, popen
        popen.__wrapped__ = original  # type: ignore[attr-defined]
    else:
        original, module.spawnv_passfds = module.spawnv_passfds, spawn


def announce(folder: str, kind: str) -> str:
    """Tells the command that this process is followed, and returns the process's folder."""
    own = os.path.join(folder, "processes", f"{os.getpid()}-{time.time_ns()}-{kind}")
    try:  # noqa: SIM105
        os.mkdir(own)
    except OSError:
        pass  # The check is over, or finds this process by itself and gives no verdict.
    return own
