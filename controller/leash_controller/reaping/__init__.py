"""Verifying which processes belong to a lease, and tearing them down. It does not use ACP."""
