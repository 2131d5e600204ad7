"""The SQLite databases. A launch loads this package only if the state directory is new."""
