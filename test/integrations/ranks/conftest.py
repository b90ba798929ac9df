"""The tests here run in two processes, from test_distributed.py."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist


class OneWorkerGloo(dist.ProcessGroupGloo):
    """In PyTorch 2.13, gloo's two workers write a group's status with no lock, which can corrupt the heap.

    `init_process_group` passes no options on to gloo, so this class takes the stock one's place.
    """

    def __init__(self, store, rank, size, timeout):
        options = self._Options()
        options._threads, options._timeout, options._devices = 1, timeout, [self.create_default_device()]
        super().__init__(store, rank, size, options)


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    torch.set_num_threads(1)
    with mock.patch.object(dist.distributed_c10d, "ProcessGroupGloo", OneWorkerGloo):
        group = {"world_size": 2, "rank": int(os.environ["RANK"]), "timeout": datetime.timedelta(minutes=3)}
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], **group)
        assert dist.group.WORLD._get_backend(torch.device("cpu")).options._threads == 1
        yield
        dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _same_draws():
    torch.manual_seed(0)
