"""The wrapper: the two processes that hold one adapter's tree. docs/wrapper.md is its contract."""
