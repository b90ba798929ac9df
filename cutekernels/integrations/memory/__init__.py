"""What a decoder's checkpointed layers keep for the backward pass, and where they keep it."""
