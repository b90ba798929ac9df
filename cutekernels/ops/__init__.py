"""One folder for each family of ops. Tuning files name kernels by these folders, so they stay."""
