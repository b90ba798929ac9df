"""What a worker process does with one contender in one race."""

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import cutekernels as ck
from bench.cases import HOST_RACE, Race
from bench.contenders import CONTENDERS, ops_of
from bench.timing import device_microseconds, host_microseconds
from cutekernels.testing.parity import expect, named_outputs, trainable

# Peers round at other points than we do, so this only has to tell right results from wrong ones.
MAX_RELATIVE_ERROR = 0.02
HOST_ROUNDS = 9


class Entry:
    def __init__(self, name: str, race: Race) -> None:
        self.backend, self.case = CONTENDERS[name].backend, race.case
        self.op = ops_of(name)[race.op]
        self.arguments = self.case.arguments("cuda")
        self.inputs = trainable(self.arguments)
        shapes = self.case.op.function(**self.case.arguments("meta"))
        self.upstream = list(self.case.upstream(named_outputs(self.case, shapes), "cuda").values())
        self.originals = [
            (tensor.data, tensor.detach().clone()) for tensor in (*self.inputs.values(), *self.upstream)
        ]

    def restore(self) -> None:
        """Some peers overwrite their inputs."""
        for tensor, original in self.originals:
            tensor.copy_(original)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        """Strictness asserts the path of every call of ours."""
        with ck.use_backend(self.backend or "auto", strict=True), warnings.catch_warnings(action="ignore"):
            yield

    def forward(self) -> Any:
        return self.op(**self.arguments)

    def step(self) -> tuple[Any, Sequence[torch.Tensor]]:
        outputs = self.forward()
        return outputs, torch.autograd.grad(outputs, tuple(self.inputs.values()), self.upstream)

    def check(self) -> None:
        outputs, gradients = self.step()
        results = named_outputs(self.case, outputs)
        results |= {f"d{name}": gradient for name, gradient in zip(self.inputs, gradients, strict=True)}
        for name, (truth, _, _) in expect(self.case, "cuda").items():
            error = float((results[name].detach() - truth).norm() / truth.norm())
            if not error <= MAX_RELATIVE_ERROR:
                raise AssertionError(f"{name} is wrong, with a relative error of {error:.2g}")


def warm_up(name: str, race: Race) -> bool:
    """Compile the entry, and say whether the contender has this op at all."""
    if race.op not in ops_of(name):
        return False
    entry = Entry(name, race)
    with entry.selected():
        entry.step()
    del entry
    torch.cuda.empty_cache()
    return True


def time_entry(name: str, race: Race, repeats: int) -> float | None:
    if race.op not in ops_of(name):
        return None
    entry = Entry(name, race)
    with entry.selected():
        entry.check()
        torch.cuda.empty_cache()
        entry.step()
        microseconds = device_microseconds(entry.step, repeats, entry.restore)
    del entry
    torch.cuda.empty_cache()
    return microseconds


def time_floor(race: Race, repeats: int) -> float:
    source = torch.randn(race.passes * race.elements // 2, dtype=race.case.dtype, device="cuda")
    target = source.clone()
    return device_microseconds(lambda: target.copy_(source), repeats)


def time_host(names: Sequence[str]) -> dict[str, dict[str, float]]:
    """All in one process and in turns, because a host's speed drifts."""
    entries = {name: Entry(name, HOST_RACE) for name in names}
    times: dict[str, dict[str, list[float]]] = {
        name: {"forward": [], "forward_backward": [], "on_one_thread": []} for name in names
    }
    for _ in range(HOST_ROUNDS):
        for name, entry in entries.items():
            with entry.selected():
                entry.step()
                times[name]["forward"].append(host_microseconds(entry.forward))
                times[name]["forward_backward"].append(host_microseconds(entry.step))
                # A training step wakes autograd's thread once, not once for each op.
                with torch.autograd.set_multithreading_enabled(False):
                    times[name]["on_one_thread"].append(host_microseconds(entry.step))
    return {name: {kind: statistics.median(t) for kind, t in kinds.items()} for name, kinds in times.items()}
