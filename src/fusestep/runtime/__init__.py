"""Everything between `step()` and a backend: state, checks, plans, checkpoints and shards."""
