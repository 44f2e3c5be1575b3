"""Python runs this as it starts any process of a check. The checker loads only if torch does.

That may be another environment's Python, so this imports nothing but what every one has loaded.
"""

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

# The folder that the processes of a check share, and the log of the pytest run that they are in.
FOLDER_VARIABLE = "GRAPHFENCE_CHECK_FOLDER"
TESTS_VARIABLE = "GRAPHFENCE_CHECK_TESTS"
_HERE = os.path.dirname(os.path.abspath(__file__))


def inherited(env: "Mapping[Any, Any]", folder: str) -> "dict[str, str]":
    """`env`, with what makes a process that gets it part of the check."""
    ours = {name: os.environ[name] for name in (TESTS_VARIABLE,) if name in os.environ}
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
    paths = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
    path = os.pathsep.join([_HERE, *(each for each in paths if each != _HERE)])
    return {**ours, FOLDER_VARIABLE: folder, **given, "PYTHONPATH": path}


def pass_on(module: "Any", folder: str) -> None:
    """Tests often give a child an environment of their own making, or set PYTHONPATH anew.

    `module` is `subprocess` or `multiprocessing.util`.
    """

    def popen(self: object, *args: "Any", env: "Any" = None, **kwargs: "Any") -> None:
        if len(args) <= 10:  # or env is among them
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
    """Tells the command that this process is followed, and returns a folder of its own."""
    own = os.path.join(folder, "processes", f"{os.getpid()}-{time.time_ns()}-{kind}")
    try:  # noqa: SIM105
        os.mkdir(own)
    except OSError:
        pass  # The check is over, or finds this process by itself and gives no verdict.
    return own


class Finder:
    """Runs `around[name](load, module)` in place of loading a module."""

    def __init__(self, around: "dict[str, Callable[[Any, Any], None]]") -> None:
        self.around = around

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.around:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in behind)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_instead(module: object) -> None:
                vars(spec.loader).pop("exec_module", None)
                self.around.pop(name)(load, module)

            spec.loader.exec_module = load_instead
        return spec


def _follow(folder: str) -> None:
    def around_starter(load: "Any", module: object) -> None:
        load(module)
        pass_on(module, folder)

    def around_torch(load: "Any", module: object) -> None:
        # Inductor's compilers run none of the program.
        helps = any("compile_worker" in word for word in getattr(sys, "orig_argv", ())[:3])
        own = announce(folder, "helper" if helps else "started")
        load(module)
        if helps:
            os.register_at_fork(after_in_child=lambda: announce(folder, "helper"))
            return
        try:
            _import_graphfence()
            from graphfence.checker.runs.process import follow

            follow(folder, own)
        except Exception as error:
            # The program goes on unchecked, and the run gets no verdict.
            if os.path.isdir(own):
                with open(os.path.join(own, "failed"), "w", encoding="utf-8") as file:
                    file.write(f"{type(error).__name__}: {error}")

    around: dict[str, Any] = {"torch": around_torch}
    around["subprocess"] = around["multiprocessing.util"] = around_starter
    for name in [name for name in around if name in sys.modules]:
        around.pop(name)(lambda _: None, sys.modules[name])
    sys.meta_path.insert(0, Finder(around))


def _import_graphfence() -> None:
    """The command's own copy, without the packages that are installed beside it."""
    from importlib import machinery, util

    if "graphfence" not in sys.modules:
        source = os.path.normpath(os.path.join(_HERE, "../../../.."))
        spec: Any = machinery.PathFinder.find_spec("graphfence", [source])
        sys.modules["graphfence"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["graphfence"])


def _make_way() -> None:
    """For the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [path for path in sys.path if path != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    # A rank of `graphfence check` has taps of its own, also where another check has started it.
    is_rank = "graphfence.checker.runs.runner" in getattr(sys, "orig_argv", ())
    if FOLDER_VARIABLE in os.environ and not is_rank:
        _follow(os.environ[FOLDER_VARIABLE])
    _make_way()
