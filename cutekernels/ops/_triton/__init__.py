"""What the Triton kernels share. `backend` works without the compiler; `rows` imports it."""
