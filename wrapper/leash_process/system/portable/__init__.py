"""Tracking a tree with no subreaper, tag or pidfd. macOS needs this back end; Linux can use it."""
