"""Shards, their geometry, and what ranks tell each other."""
