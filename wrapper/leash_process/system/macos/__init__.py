"""kqueue and libproc, for what psutil does not provide. docs/systems.md has the rules."""
