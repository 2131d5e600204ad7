"""Session lifecycles. Start at `session.py`, the state machine; `pool.py` indexes them by key."""
