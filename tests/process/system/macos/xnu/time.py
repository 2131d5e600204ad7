"""The wall clock, consistent with the model's start times."""

from time import CLOCK_BOOTTIME, clock_gettime, monotonic, sleep  # noqa: F401

from . import BOOT_TIME_TICKS


def time():
    return (int(clock_gettime(CLOCK_BOOTTIME) * 100) + BOOT_TIME_TICKS) / 100
