"""A model of macOS: real Linux processes, behind interfaces that behave as macOS's do.

`install.py` makes `leash_process.system` import these modules in place of the ones with the same
names. Each difference from Linux cites its source: a file and function of XNU, psutil or CPython.
"""

BOOT_TIME_TICKS = 0
"""The wall-clock time of the boot, in hundredths of a second. `install.py` sets it."""
