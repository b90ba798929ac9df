"""The whole-step benchmark. Run `python -m bench.step`."""
