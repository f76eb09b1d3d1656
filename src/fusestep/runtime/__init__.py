"""Everything between `step()` and a backend. docs/architecture.md has a map."""
