"""Enforcing resource limits on a running tree. The keeper loads this only if a limit is set."""
