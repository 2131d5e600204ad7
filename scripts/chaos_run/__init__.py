"""The implementation of scripts/chaos. docs/testing.md lists its invariants."""
