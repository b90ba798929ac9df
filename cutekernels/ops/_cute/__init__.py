"""What the CuTe DSL kernels share.

`backend`, `plan`, `legality`, `tuning` and `cache` work without the compiler. The other modules import it,
and their code runs while a kernel is traced: Python loops unroll, and Python values are constants.
"""
