import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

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


@pytest.mark.parametrize(
    ("value", "strict"), [("true", True), (" Yes", True), ("ON", True), ("False", False), ("", False)]
)
def test_ways_to_write_the_variables(value, strict, monkeypatch):
    monkeypatch.setenv("CUTEKERNELS_STRICT", value)
    monkeypatch.setenv("CUTEKERNELS_BACKEND", "CuteDSL")
    assert choice.read_environment() == (("nvidia-cutedsl", strict), [])


@pytest.mark.parametrize("variable", ["CUTEKERNELS_BACKEND", "CUTEKERNELS_STRICT"])
def test_a_bad_variable_is_named_by_the_first_call(variable, monkeypatch):
    monkeypatch.setenv(variable, "maybe")
    monkeypatch.setattr(choice.current, "__dict__", vars(choice._Choice()))
    with pytest.raises(ValueError, match=f"^{variable} must be"):
        ck.rms_norm(torch.ones(2, 8))


@pytest.mark.parametrize("name", ["triton", "Triton", "NVIDIA-Triton", "nvidia_triton"])
def test_ways_to_write_a_backend(name):
    ck.set_backend(name)
    assert ck.get_backend() == "nvidia-triton"


@pytest.mark.parametrize("first_out", [0, 1])
def test_blocks_of_several_threads_may_end_in_any_order(first_out):
    names, blocks = ["torch", "nvidia-triton"], [ExitStack(), ExitStack()]
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        threads = [one, other]
        for thread, block, name in zip(threads, blocks, names, strict=True):
            thread.submit(block.enter_context, ck.use_backend(name)).result()
        threads[first_out].submit(blocks[first_out].close).result()
        assert ck.get_backend() == names[1 - first_out]
        threads[1 - first_out].submit(blocks[1 - first_out].close).result()
    assert ck.get_backend() == "auto"


def test_a_block_inside_a_compiled_function():
    @torch.compile(fullgraph=True, backend="eager")
    def normalise(x):
        with ck.use_backend("torch"):
            return ck.rms_norm(x)

    with ck.testing.expect_native("torch"):
        normalise(torch.ones(2, 8))
    assert ck.get_backend() == "auto"
