"""sessions.db: session rows, settings and message history. Start at `repository.py`."""
