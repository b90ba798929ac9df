"""The base of the kinds of kernel that have nothing to tune."""

import abc
import dataclasses
from typing import Any

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Signature
from cutekernels.engines.cute.kernel import Kernel
from cutekernels.engines.cute.launching import add_launch
from cutekernels.engines.cute.plan import Key, Plan
from cutekernels.replay.recording import Recording


@dataclasses.dataclass(frozen=True)
class SingleTileKernel(Kernel):
    """Its tile is the default of its `tile_type`. A launch takes a count, the options and the operands."""

    @abc.abstractmethod
    def count(self, signature: Signature) -> int:
        """How much work the call has."""

    def launch(self, plan: Plan, signature: Signature, steps: Recording) -> None:
        if count := self.count(signature):
            values = [count, *plan.pack_options(signature.options)]
            add_launch(steps, [plan], values, list(signature.tensors.values()))

    def fault(self, key: Key, arch: Arch, tile: Any) -> str | None:
        return None if tile == self.tile_type() else "this kernel has only one tile"

    def candidates(self, key: Key, arch: Arch) -> list[Any]:
        return [self.tile_type()]
