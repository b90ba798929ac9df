"""Kernels in which a thread walks along a run of tokens, and keeps a window of the latest in registers.

`plan` and `kernel` work without the compiler, and `run` and `program` import it.
"""
