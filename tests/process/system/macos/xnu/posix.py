"""macOS has no /proc."""

import posix


def access(path, mode):
    return not str(path).startswith("/proc/") and posix.access(path, mode)


def __getattr__(name):
    return getattr(posix, name)
