"""Which parts of each of transformers' model types `patch` changes, and whether the results stay right."""
