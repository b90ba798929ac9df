"""The tensors that a gated MLP passes to the GEMMs of its epilogue form. Their options are GluOptions."""

from cutekernels.core.operands import FACTOR, PARAMETER, READ, WRITE, operands

# `gate` is `x @ gate_weight.T + gate_low @ gate_b.T + gate_bias`, and `up` likewise. `y` is their activation.
ACTIVATE = operands(
    "activate",
    x=FACTOR,
    gate_weight=FACTOR,
    up_weight=FACTOR,
    gate_low=FACTOR,
    gate_b=FACTOR,
    up_low=FACTOR,
    up_b=FACTOR,
    gate_bias=PARAMETER,
    up_bias=PARAMETER,
    gate=WRITE,
    up=WRITE,
    y=WRITE,
)
# The activation's gradient is `doutput @ weight.T + dlow @ stack.T`. It gives `dgate`, `dup` and `y`.
DIFFERENTIATE = operands(
    "differentiate",
    doutput=FACTOR,
    weight=FACTOR,
    dlow=FACTOR,
    stack=FACTOR,
    gate=READ,
    up=READ,
    dgate=WRITE,
    dup=WRITE,
    y=WRITE,
)
