"""A user's program: a script, or `-m` and a module, followed by its arguments."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from graphfence.errors import InputError


def runnable(program: list[str], module: bool) -> list[str]:
    """Refuses what Python could not run, before any rank is started."""
    name = program[0]
    if module:
        package = name.partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise InputError(f"there is no module named {name!r}")
        return ["-m", *program]
    try:
        compile(Path(name).read_bytes(), name, "exec", dont_inherit=True)
    except OSError as error:
        raise InputError(f"cannot read the script {name}: {error.strerror}") from None
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        reason = str(error) or "it is nested too deeply"
        raise InputError(f"{name} is not a Python program: {reason}") from None
    return program


def files_named_by(command: Sequence[str]) -> list[str]:
    """The existing files that a command line names: its script, its module and its arguments."""
    names = [*command, *(argument.partition("=")[2] for argument in command)]
    for flag, module in pairwise(command):
        if flag == "-m":
            # The paths are derived from the name, because finding a module imports its packages.
            stems = [os.path.join(root, *module.split(".")) for root in (os.getcwd(), *sys.path)]
            endings = (".py", "/__main__.py", "/__init__.py")
            names += [stem + ending for stem in stems for ending in endings]
    return list(filter(os.path.isfile, names))


def run_program(program: Sequence[str]) -> dict[str, object]:
    """Runs the program as `__main__`, as Python would, and returns its globals."""
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        return runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    sys.argv[:] = program
    sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    return runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
