"""What replay needs of CUDA: a pool of graphs, a clock on both sides of the queue, and the generator."""

import contextlib
import functools
import gc
import time
import warnings
from collections.abc import Callable, Iterator

import torch

from cutekernels import _compat


class Pool:
    """Its graphs use the same memory, so each overwrites what the others have left there."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # A capture cannot take memory back from the allocator's cache.
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        self._last = torch.cuda.current_stream(device)
        self.size = 0

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays it. The mode is relaxed, since a kernel may be loaded meanwhile."""
        stream, before = _stream_on(self._device), torch.cuda.memory_reserved(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            with torch.inference_mode(False):  # The generator makes tensors that all graphs share.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._handle, capture_error_mode="relaxed")
            try:
                with _without_syncs():
                    function()
            finally:
                with warnings.catch_warnings(action="ignore"):  # One that failed may be empty.
                    graph.capture_end()
        torch.cuda.current_stream(self._device).wait_stream(stream)
        self.size += max(torch.cuda.memory_reserved(self._device) - before, 0)
        return graph.replay

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor in the same place that does not own it, so that later captures may use that memory too."""
        whole = tensor.untyped_storage()
        storage = _compat.storage_at(whole.data_ptr(), whole.device, whole.nbytes())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def take_turn(self) -> None:
        """Before any use of its memory, which may come from another stream than the last."""
        if (stream := torch.cuda.current_stream(self._device)) != self._last:
            stream.wait_stream(self._last)
            self._last = stream


@contextlib.contextmanager
def _without_syncs() -> Iterator[None]:
    """A sync raises before CUDA sees it, as that would spoil the generator. A finaliser may sync too."""
    with contextlib.ExitStack() as later:
        with warnings.catch_warnings(action="ignore"):
            later.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        later.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        yield


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream and thread, and those must not come from a pool."""
    with (
        torch.cuda.stream(stream := torch.cuda.Stream(device)),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        x = torch.ones(16, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
        torch.autograd.grad(torch.addmm(x[0], x, x), x, x)
    return stream


class Stopwatch:
    """It starts at once, and never waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._began = torch.cuda.current_stream(device), time.perf_counter()
        self._start = self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def stop(self) -> None:
        self._end = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        self._on_host = time.perf_counter() - self._began

    def read(self) -> tuple[float, float] | None:
        """The seconds on the host and on the GPU, once that has got so far."""
        return (self._on_host, self._start.elapsed_time(self._end) / 1000) if self._end.query() else None


class Draws:
    """The random numbers that a card draws from now on. None of this waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.cuda.default_generators[device.index]
        self._state, self._offset = self._generator.get_state(), self._generator.get_offset()

    def count(self) -> int:
        return self._generator.get_offset() - self._offset

    def undo(self) -> None:
        self._generator.set_state(self._state)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        later = self._generator.get_state()
        self.undo()
        try:
            yield
        finally:
            self._generator.set_state(later)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"
