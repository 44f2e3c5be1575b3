"""The command line without the cost of a new interpreter."""

import sys
from unittest import mock

import pytest

from graphfence.cli.app import main


def run_in_process(*arguments):
    """The exit code."""
    with (
        mock.patch.object(sys, "argv", ["graphfence", *map(str, arguments)]),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code
