import threading

import pytest
import torch

import cutekernels as ck
from cutekernels.dispatch import choice


def test_set_and_use_backend():
    ck.set_backend("torch")
    with ck.use_backend("nvidia-triton"):
        assert ck.get_backend() == "nvidia-triton"
    with pytest.raises(KeyError), ck.use_backend("nvidia-cutedsl", strict=True):
        raise KeyError
    assert choice.current.request == ("torch", False)


def test_a_bad_name_lists_the_valid_ones_and_changes_nothing():
    with pytest.raises(ValueError, match="'auto', 'nvidia-cutedsl', 'nvidia-triton', 'torch'; got 'cute'"):
        ck.set_backend("cute")
    with pytest.raises(TypeError, match="strict"):
        ck.set_backend("torch", strict="no")
    assert ck.get_backend() == "auto"


def test_the_choice_is_process_wide():
    thread = threading.Thread(target=ck.set_backend, args=["torch"])
    thread.start()
    thread.join()
    assert ck.get_backend() == "torch"


def test_backward_asks_for_what_forward_asked_for():
    with ck.use_backend("torch"):
        y = ck.rms_norm(torch.ones(2, 8, requires_grad=True))
    with ck.use_backend("nvidia-cutedsl", strict=True), ck.trace() as calls:
        y.sum().backward()
    assert [call.requested for call in calls] == ["torch"]


def test_the_environment_sets_the_starting_value(python):
    script = (
        "from cutekernels.dispatch.choice import current; assert current.request == ('nvidia-triton', True)"
    )
    python(script, CUTEKERNELS_BACKEND="nvidia-triton", CUTEKERNELS_STRICT="1")()


@pytest.mark.parametrize("variable", ["CUTEKERNELS_BACKEND", "CUTEKERNELS_STRICT"])
def test_a_bad_environment_value_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ValueError, match=f"^{variable} must be"):
        choice._request_from_environment()
