"""Values and pure functions. Nothing here performs I/O or knows the operating system."""
