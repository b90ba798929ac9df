"""What every kind of CuTe DSL kernel has in common. Each kind has a folder here.

`plan`, `kernel`, `tuning`, `occupancy` and `cache` work without the compiler. The other modules import it.
The code in `ptx`, `blackwell` and `fragment` runs while a kernel is traced: Python loops unroll, and Python
values are constants.
"""
