"""Linux: /proc, pidfds, the subreaper, the tag and cgroups."""
