"""How much work a group of processes does."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Activity:
    """Of a group of processes, since the sample before."""

    is_first_sample: bool = False
    """Then the rates are averages since each process started."""
    is_runnable: bool = False
    """At this sample."""
    is_busy: bool = False
    """It has used much CPU time, written data, or stayed runnable."""
    is_computing: bool = False
    """Its live processes have used more CPU time than idle ones do, as a driver of a GPU does."""
    has_output: bool = False
    """It has a file open for writing, or has written one."""
    last_write_ticks: int = 0
    """When it is last known to have written to a file."""
