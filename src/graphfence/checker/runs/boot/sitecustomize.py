"""Python runs this as it starts any process of a check. The checker loads only if torch does.

That may be another environment's Python, so this imports only what every Python has loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from graphfence.checker.runs.boot import graphfence_startup as startup
else:
    # From this folder, and out of sight again: a process without torch must show nothing of ours.
    startup = __import__("graphfence_startup")
    del sys.modules["graphfence_startup"]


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
        startup.pass_on(module, folder)

    def around_torch(load: "Any", module: object) -> None:
        # Inductor's compilers run none of the program.
        helps = any("compile_worker" in word for word in getattr(sys, "orig_argv", ())[:3])
        own = startup.announce(folder, "helper" if helps else "started")
        load(module)
        if helps:
            os.register_at_fork(after_in_child=lambda: startup.announce(folder, "helper"))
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
    """Imports the command's own graphfence, without the packages that are installed beside it."""
    from importlib import machinery, util

    if "graphfence" not in sys.modules:
        source = os.path.normpath(os.path.join(startup.HERE, "../../../.."))
        spec: Any = machinery.PathFinder.find_spec("graphfence", [source])
        sys.modules["graphfence"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["graphfence"])


def _load_hidden_sitecustomize() -> None:
    """Loads the sitecustomize that this one hides, if there is one."""
    sys.path[:] = [path for path in sys.path if path != startup.HERE]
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
    if startup.FOLDER_VARIABLE in os.environ and not is_rank:
        _follow(os.environ[startup.FOLDER_VARIABLE])
    _load_hidden_sitecustomize()
