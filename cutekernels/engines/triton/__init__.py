"""What the Triton kernels have in common. `kernel` works without the compiler; the others import it."""
