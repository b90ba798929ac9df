"""The causal convolution in CuTe DSL. Each pass reads its inputs once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutekernels.engines.cute.window.kernel import window_kernel
from cutekernels.engines.cute.window.plan import Operand, Tile
from cutekernels.ops.convolution.operands import Backward, ConvOptions, Forward
from cutekernels.ops.glu.nvidia_cutedsl import Gated
from cutekernels.ops.glu.operands import GluOptions

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.window.run import Run, Token


class _Convolution:
    """Its taps and its window go by how many tokens they look back."""

    def __init__(self, run: "Run", t: Forward[Operand] | Backward[Operand]) -> None:
        self._x, self.taps = t.x, run.parameters(t.weight)[::-1]
        self._bias = run.parameters(t.bias)[0] if t.bias else run.zeros
        self._earlier = run.carried(run.earlier(t.x, len(self.taps) - 1) if t.x else [])

    def slide(self, token: "Token") -> list["Fragment"]:
        """The window that ends with this token."""
        window = [token.load(self._x), *self._earlier.get()]
        self._earlier.set(window[:-1])
        return window

    def before_activation(self, token: "Token", window: Sequence["Fragment"]) -> "Fragment":
        total = self._bias
        for lag, (tap, x) in enumerate(zip(self.taps, window, strict=True)):
            total = token.add(total, tap * x, lag)
        return total


@window_kernel(Forward, Tile(vector=8, steps=4, stages=4, threads=128, resident=4))
def forward(run: "Run", options: ConvOptions, t: Forward[Operand]) -> None:
    convolution = _Convolution(run, t)
    for token in run:
        z = convolution.before_activation(token, convolution.slide(token))
        token.store(t.y, z * z.sigmoid()[0] if options.silu else z)


@window_kernel(Backward, Tile(vector=4, steps=0, stages=3, threads=128, resident=4), delays=True)
def backward(run: "Run", options: ConvOptions, t: Backward[Operand]) -> None:
    convolution = _Convolution(run, t)
    unfinished = run.carried([run.zeros] * (options.width - 1))  # The dx of the latest tokens.
    dtaps, dbias = run.carried([run.zeros] * options.width), run.carried([run.zeros])
    for token in run:
        dz, window = token.load(t.dy), convolution.slide(token) if t.x else []
        if options.silu:
            z = convolution.before_activation(token, window)
            dz = (dz * Gated(GluOptions(), z, z).gate_slope).settled()
        if t.dx:
            pairs = enumerate(zip([run.zeros, *unfinished.get()], convolution.taps, strict=True))
            *later, finished = (token.add(total, tap * dz, lag) for lag, (total, tap) in pairs)
            unfinished.set(later)
            token.store(t.dx, finished)
        if t.dweight:
            pairs = enumerate(zip(dtaps.get(), window, strict=True))
            dtaps.set([token.add(total, x * dz, lag, once=True) for lag, (total, x) in pairs])
        if t.dbias:
            dbias.set([token.add(dbias.get()[0], dz, once=True)])
    if t.dweight:
        run.store_sums(t.dweight, dtaps.get()[::-1])
    if t.dbias:
        run.store_sums(t.dbias, dbias.get())
