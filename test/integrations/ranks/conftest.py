"""The tests here run under torchrun, from test_distributed.py."""

import datetime

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _same_draws():
    torch.manual_seed(0)
