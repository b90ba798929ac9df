"""Kernels that give each element a thread, which loads and stores single numbers anywhere.

They serve tables of indices. `plan` and `kernel` work without the compiler, and `program` imports it.
"""
