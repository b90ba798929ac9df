"""`make verify`, which proves that kernels have no race or hang. docs/hardware.md says how far that goes."""
