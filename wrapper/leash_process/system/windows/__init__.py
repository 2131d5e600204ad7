"""The Windows back end: job objects and process handles. docs/windows.md is its manual."""
