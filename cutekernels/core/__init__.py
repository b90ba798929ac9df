"""What an op is: its two doors, checks, operands, layouts, DTensors and sequences of kernels. Private."""
