"""Whether symmetric memory may be used, asked by real ranks of a stand-in driver."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

from graphfence.compat.cuda_driver import has_native_atomics
from graphfence.distributed.group import Group
from graphfence.distributed.symmetric import symmetric_obstacle


class Driver:
    """libcuda, in which `atomics` is the answer, or None for an error."""

    def __init__(self, atomics):
        self.atomics = atomics

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, ordinal):
        device[0] = 100 + ordinal
        return 0

    def cuDeviceGetP2PAttribute(self, value, attribute, source, target):
        assert (attribute, source.value, target.value) == (3, 100, 101)
        value[0] = self.atomics or 0
        return 101 * (self.atomics is None)


def obstacle(hosts="aa", gpus=("pq", "qp"), atomics=(1, 1), may_share=False):
    rank = dist.get_rank()
    with (
        mock.patch("socket.gethostname", lambda: hosts[rank]),
        mock.patch("ctypes.CDLL", lambda _: Driver(atomics[rank])),
        mock.patch("torch.cuda.device_count", lambda: len(gpus[rank])),
        mock.patch(
            "torch.cuda.get_device_properties", lambda i: SimpleNamespace(uuid=gpus[rank][i])
        ),
    ):
        return symmetric_obstacle(Group.of(None), torch.device("cpu"), may_share)


def ask(machine):
    return obstacle(**machine)


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({}, None),
        ({"atomics": (1, 0)}, "rank 1's lacks them"),
        ({"atomics": (None, 1)}, "rank 0 could not ask"),
        ({"hosts": "ab"}, "across hosts"),
        ({"gpus": ("pq", "q")}, "rank 1 does not"),
        ({"gpus": ("p", "p")}, "shared GPU"),
        ({"gpus": ("p", "p"), "atomics": (None, None), "may_share": True}, None),
    ],
)
def test_all_ranks_get_one_answer(machine, words):
    first, second = on_ranks(ask, machine)
    assert first == second
    assert first is None if words is None else words in first


@pytest.mark.gpu
def test_the_real_driver_is_reached_and_its_errors_are_no_yes():
    with pytest.raises(OSError, match="answered with error 101"):
        has_native_atomics(0, torch.cuda.device_count())
