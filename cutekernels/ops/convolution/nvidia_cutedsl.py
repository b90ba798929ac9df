"""The causal convolution in CuTe DSL. Each pass reads its inputs once."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from cutekernels.engines.cute.window.kernel import window_kernel
from cutekernels.engines.cute.window.plan import Operand, Tile
from cutekernels.engines.sequence import KernelSequence, Stage
from cutekernels.ops.convolution.operands import Backward, ConvOptions, Forward

if TYPE_CHECKING:
    from cutekernels.engines.cute.fragment import Fragment
    from cutekernels.engines.cute.window.run import Run, Token


class _Convolution:
    """Its taps and its window go by how many tokens they look back."""

    def __init__(self, run: "Run", t: Forward[Operand] | Backward[Operand]) -> None:
        self._x, self.taps = t.x, run.parameters(t.weight)[::-1]
        self._bias = run.parameters(t.bias)[0] if t.bias else run.zeros
        self._earlier = run.carry(run.earlier(t.x, len(self.taps) - 1) if t.x else [])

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


def _silu_slope(z: "Fragment") -> "Fragment":
    opening, closing = z.sigmoid()
    return opening * (z * closing + 1.0)


def _gradients(run: "Run", options: ConvOptions, t: Backward[Operand]) -> None:
    convolution = _Convolution(run, t)
    unfinished = run.carry([run.zeros] * (options.width - 1))  # The dx of the latest tokens.
    dtaps, dbias = run.carry([run.zeros] * options.width), run.carry([run.zeros])
    for token in run:
        dz, window = token.load(t.dy), convolution.slide(token) if t.x else []
        if options.silu:
            dz = (dz * _silu_slope(convolution.before_activation(token, window))).settled()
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


@window_kernel(Backward, Tile(vector=4, steps=0, stages=3, threads=128, resident=4), delays=True)
def input_gradient(run: "Run", options: ConvOptions, t: Backward[Operand]) -> None:
    _gradients(run, options, t)


@window_kernel(Backward, Tile(vector=4, steps=0, stages=3, threads=128, resident=4), delays=True)
def all_gradients(run: "Run", options: ConvOptions, t: Backward[Operand]) -> None:
    """It is tuned apart, since the sums take registers and each run leaves partials."""
    _gradients(run, options, t)


def _backward(options: ConvOptions, t: Backward[Tensor]) -> Iterator[Stage]:
    is_frozen = t.dweight is None and t.dbias is None
    yield Stage(input_gradient if is_frozen else all_gradients, t, options)


backward = KernelSequence(_backward)
