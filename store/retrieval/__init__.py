"""Counts, sampling and top-k, which each shard answers for its own rows."""
