"""What the kernels of each backend have in common. Nothing here knows any op. Private."""
