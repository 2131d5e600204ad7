"""`acp-leash proxy`: one adapter for all of an editor's sessions, with a lifecycle for each."""
