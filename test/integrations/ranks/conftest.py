"""The tests here run in two processes, from test_distributed.py."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        os.environ["RENDEZVOUS"],
        world_size=2,
        rank=int(os.environ["RANK"]),
        timeout=datetime.timedelta(minutes=3),
    )
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _same_draws():
    torch.manual_seed(0)
