"""Where the epilogue form is tested: on Hopper, or with its real plans and each kernel's reference."""

import pytest
import torch

import cutekernels as ck


@pytest.fixture
def hopper(request):
    if torch.cuda.get_device_capability() != (9, 0) or request.config.getoption("--plans-for"):
        pytest.skip("only Hopper's own plans have the epilogue form")
    with ck.use_backend("nvidia-cutedsl", strict=True):
        yield "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.optional])])
def device(request, pretend_gpu):
    if request.param == "cuda":
        return request.getfixturevalue("hopper")
    pretend_gpu("sm_90")
    return "cpu"
