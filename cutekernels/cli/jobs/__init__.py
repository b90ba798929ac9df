"""Times a fine-tuning job through TRL's trainers, for `cutekernels bench` and for `bench.jobs`."""
