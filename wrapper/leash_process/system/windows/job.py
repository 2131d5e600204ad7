"""The job object that holds a keeper's tree, and its limits. Its name has the keeper's identity."""

import ctypes
import os
from contextlib import suppress
from ctypes import Array, Structure, byref, c_int64, c_size_t, c_uint32, c_uint64, sizeof
from typing import Any

from ... import LeashError
from ...model.identity import Identity
from ...model.limits import Limits, Resource
from ..kernel_limits import KernelLimits
from . import api
from .process_handle import FILETIME_UNITS_PER_TICK, format_object_name

_JOB_OBJECT_QUERY = 0x4
_ACCOUNTING, _PROCESS_IDS, _COMPLETION_PORT, _EXTENDED_LIMITS, _CPU_RATE = 1, 3, 7, 9, 15
"""Values of JOBOBJECTINFOCLASS."""
_LIMIT_PROCESSES, _LIMIT_MEMORY, _BREAKAWAY_OK, _KILL_ON_CLOSE = 0x8, 0x200, 0x800, 0x2000
_CPU_RATE_HARD_CAP = 0x1 | 0x4
_MAX_CPU_RATE = 10_000  # all processors
_RESOURCES_BY_MESSAGE = {3: Resource.PROCESSES, 10: Resource.MEMORY}  # JOB_OBJECT_MSG_*


class _BasicLimits(Structure):
    _fields_ = (
        ("time_limits", c_int64 * 2),
        ("flags", c_uint32),
        ("working_set_limits", c_size_t * 2),
        ("process_count", c_uint32),
        ("affinity", c_size_t),
        ("scheduling_classes", c_uint32 * 2),
    )


class _ExtendedLimits(Structure):
    _fields_ = (
        ("basic", _BasicLimits),
        ("io_counters", c_uint64 * 6),
        ("process_memory_bytes", c_size_t),
        ("job_memory_bytes", c_size_t),
        ("peak_memory_bytes", c_size_t * 2),
    )


class Job:
    """Two nested jobs. When the keeper exits, the kernel terminates every process left in them.

    CREATE_BREAKAWAY_FROM_JOB fails unless the job allows it. The inner job does, so the process
    starts; the outer job does not, so the process stays in that one.
    """

    def __init__(self, keeper: Identity) -> None:
        self.outer = api.open_handle("CreateJobObjectW", None, format_object_name("job", keeper))
        if ctypes.get_last_error() == api.ERROR_ALREADY_EXISTS:
            raise LeashError("another program has taken the name of this session's job object")
        inner = api.open_handle("CreateJobObjectW", None, None)
        self.handles = [self.outer, inner]
        _set_limits(self.outer, _KILL_ON_CLOSE, Limits())
        _set_limits(inner, _BREAKAWAY_OK, Limits())

    def list_pids(self) -> list[int]:
        return _list_pids(self.outer)


class JobLimits(KernelLimits):
    """A job refuses allocations, and kills no process. It is closed when the keeper exits."""

    name = "a job object"
    enforced_resources = (Resource.MEMORY, Resource.PROCESSES)

    def __init__(self, job: Job, limits: Limits) -> None:
        super().__init__()
        self._job = job.outer
        self._hit_counts = dict.fromkeys(_RESOURCES_BY_MESSAGE.values(), 0)
        self._port = api.open_handle("CreateIoCompletionPort", api.INVALID_HANDLE_VALUE, None, 0, 1)
        _set_information(self._job, _COMPLETION_PORT, (c_size_t * 2)(0, self._port))  # key, port
        _set_limits(self._job, _KILL_ON_CLOSE, limits)
        if limits.cpus:
            try:
                self._set_cpu_limit(limits.cpus)
                self.enforced_resources += (Resource.CPUS,)
            except OSError as error:  # for example under Remote Desktop's fair-share scheduling
                self.unavailable_reason = f"the job object refuses it ({error.strerror})"

    def read_hit_counts(self) -> dict[Resource, int]:
        message, key, pid = c_uint32(), c_size_t(), c_size_t()
        outputs = byref(message), byref(key), byref(pid)
        while api.call_unchecked("GetQueuedCompletionStatus", self._port, *outputs, 0):
            if resource := _RESOURCES_BY_MESSAGE.get(message.value):
                self._hit_counts[resource] += 1
        return self._hit_counts

    def set_limits(self, limits: Limits) -> None:
        """Errors are ignored, since the keeper's exit would terminate the spared processes."""
        with suppress(OSError):
            _set_limits(self._job, _KILL_ON_CLOSE, limits)
            if Resource.CPUS in self.enforced_resources:
                self._set_cpu_limit(limits.cpus)

    def _set_cpu_limit(self, cpus: float) -> None:
        rate = min(max(round(cpus / (os.cpu_count() or 1) * _MAX_CPU_RATE), 1), _MAX_CPU_RATE)
        flags_and_rate = (_CPU_RATE_HARD_CAP, rate) if cpus else (0, 0)
        _set_information(self._job, _CPU_RATE, (c_uint32 * 2)(*flags_and_rate))


def query_job(keeper: Identity) -> tuple[list[int], int]:
    """Return the PIDs in the keeper's job, and the CPU ticks of all its members, past and present.

    Both are empty if the process is no keeper. The handle is not kept: it would keep the job alive.
    """
    totals = (c_int64 * 6)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION: user and kernel time first
    try:
        name = format_object_name("job", keeper)
        job = api.open_handle("OpenJobObjectW", _JOB_OBJECT_QUERY, False, name)
        api.call_checked("QueryInformationJobObject", job, _ACCOUNTING, totals, sizeof(totals), 0)
        return _list_pids(job), (totals[0] + totals[1]) // FILETIME_UNITS_PER_TICK
    except OSError:
        return [], 0


def _set_limits(job: api.Handle, flags: int, limits: Limits) -> None:
    """Replace the job's flags, and its memory and process limits."""
    flags |= _LIMIT_MEMORY * bool(limits.memory) | _LIMIT_PROCESSES * bool(limits.processes)
    basic = _BasicLimits(flags=flags, process_count=limits.processes)
    _set_information(job, _EXTENDED_LIMITS, _ExtendedLimits(basic, job_memory_bytes=limits.memory))


def _set_information(job: api.Handle, info_class: int, value: Structure | Array[Any]) -> None:
    api.call_checked("SetInformationJobObject", job, info_class, byref(value), sizeof(value))


def _list_pids(job: api.Handle, capacity: int = 256) -> list[int]:
    class ProcessIdList(Structure):
        _fields_ = (("total", c_uint32), ("count", c_uint32), ("pids", c_size_t * capacity))

    result = ProcessIdList()
    arguments = job, _PROCESS_IDS, byref(result), sizeof(result), None
    if api.call_unchecked("QueryInformationJobObject", *arguments):
        return list(result.pids[: result.count])
    if ctypes.get_last_error() != api.ERROR_MORE_DATA:
        raise ctypes.WinError(ctypes.get_last_error())
    return _list_pids(job, capacity * 4)
