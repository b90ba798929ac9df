"""The tensors that the delta rule's gates pass to their backends. There are no options."""

from cutekernels.core.operands import ABSENT, ColumnSum, Operands, Parameter, Read, T, Write


class Forward(Operands[T]):
    a: Read[T]
    b: Read[T]
    a_log: Parameter[T]
    dt_bias: Parameter[T]
    log_decay: Write[T]
    beta: Write[T]


class Backward(Operands[T]):
    """`db` needs `dbeta`, and the other gradients need `dlog_decay`."""

    a: Read[T]
    b: Read[T]
    a_log: Parameter[T]
    dt_bias: Parameter[T]
    dlog_decay: Read[T] = ABSENT
    dbeta: Read[T] = ABSENT
    da: Write[T] = ABSENT
    db: Write[T] = ABSENT
    da_log: ColumnSum[T] = ABSENT
    ddt_bias: ColumnSum[T] = ABSENT
