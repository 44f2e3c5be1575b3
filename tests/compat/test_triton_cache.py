import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from graphfence.compat.triton_cache import settle_cache_keys
from graphfence.inference.kernels import tuned
from graphfence.inference.kernels.linear.gemm import _gemm
from graphfence.inference.kernels.linear.project import _project

settle_cache_keys(package="graphfence.inference.kernels")
keys = {kernel: kernel.cache_key for kernel in (_gemm, _project)[:: int(sys.argv[1])]}
print(keys[_gemm], keys[_project])
"""


def test_a_kernel_s_cache_key_does_not_depend_on_which_kernel_ran_first():
    pytest.importorskip("triton")
    compiling = {**os.environ, "TRITON_INTERPRET": "0"}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, order], env=compiling)
        for order in ("1", "-1")
    )
    assert forwards == backwards
