"""Kernels that go through lists of tensors element by element, as an optimiser does.

`plan` and `kernel` work without the compiler, and `program` imports it.
"""
