"""In the interpreter, every kernel test is also a test that the kernel stays inside its tensors."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@triton.jit
def touch(x, first, count, ACCESS: tl.constexpr):
    places, mask = x + first + tl.arange(0, 8), tl.arange(0, 8) < count
    if ACCESS == "load":
        tl.load(places, mask=mask)
    elif ACCESS == "store":
        tl.store(places, 1, mask=mask)
    else:
        tl.atomic_add(places, 1, mask=mask)


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
@pytest.mark.parametrize(("first", "count"), [(0, 6), (-1, 3)])
def test_one_element_beyond_a_tensor_fails_the_launch(access, first, count):
    x = torch.zeros(16, dtype=torch.int32)[4:9]
    touch[(1,)](x, 0, 5, access)
    with pytest.raises(triton.TritonError, match="in none of the kernel's tensors"):
        touch[(1,)](x, first, count, access)
