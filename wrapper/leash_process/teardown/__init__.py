"""Terminating a tree. The wrapper loads this only when it has processes to terminate."""
