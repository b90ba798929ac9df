"""Row kernels: they load rows, reduce them and write them. docs/kernels.md has a picture of their tiles.

`kernel`, `tile`, `tilings`, `legality` and `plan` decide how a call is run, and need no compiler. `launch` is
the host's side of it. The rest runs while a kernel is traced, from `program` down to `loads` and `stores`.
"""
