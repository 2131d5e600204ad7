"""Putting acp-leash in front of the agents in clients' settings, and taking it out again.

`clients` knows what each client runs, `prefix` adds acp-leash to that command, and `settings` plans
the edit of one file. Nothing is written until the command line applies a `FileChange`.
"""
