"""Assertions about the path that calls take.

The other modules here are the project's parity harness. They need no pytest, and are not public.
"""

from cutekernels.testing.expectations import expect_fallback, expect_native

__all__ = ["expect_fallback", "expect_native"]
