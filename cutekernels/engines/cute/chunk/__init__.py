"""Chunk kernels: chains of small matmuls on a chunk of tokens. docs/linear-attention.md explains them.

`plan.py` and `kernel.py` need no compiler. The others are traced.
"""
