"""Calls into the C library. Each returns the bytes that the kernel wrote, or b"" on failure."""

import ctypes

_libc = ctypes.CDLL(None)
_CTL_KERN, _KERN_PROC, _KERN_PROC_PID = 1, 14, 1
_KINFO_PROC_BYTES = 648
_RUSAGE_INFO_V4, _RUSAGE_BYTES = 4, 296
_PROC_PPID_ONLY, _PROC_PIDLISTFDS = 6, 1


def read_host_uuid() -> bytes:
    uuid, timeout = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(1, 0)
    return b"" if _libc.gethostuuid(uuid, timeout) else uuid.raw


def read_sysctl_string(name: bytes) -> bytes:
    text, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    error = _libc.sysctlbyname(name, text, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if error else text.value


def read_kinfo_proc(pid: int) -> bytes:
    mib = (ctypes.c_int * 4)(_CTL_KERN, _KERN_PROC, _KERN_PROC_PID, pid)
    info, size = ctypes.create_string_buffer(_KINFO_PROC_BYTES), ctypes.c_size_t(_KINFO_PROC_BYTES)
    error = _libc.sysctl(mib, 4, info, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if error else info.raw[: size.value]


def read_rusage_info(pid: int) -> bytes:
    info = ctypes.create_string_buffer(_RUSAGE_BYTES)
    return b"" if _libc.proc_pid_rusage(pid, _RUSAGE_INFO_V4, info) else info.raw


def read_descriptor_info(pid: int, fd: int, flavor: int, size_bytes: int) -> bytes:
    info = ctypes.create_string_buffer(size_bytes)
    used_bytes = _libc.proc_pidfdinfo(pid, fd, flavor, info, size_bytes)
    return info.raw if used_bytes == size_bytes else b""


def read_descriptor_list(pid: int) -> bytes:
    return _read_list("proc_pidinfo", pid, _PROC_PIDLISTFDS, ctypes.c_uint64(0))


def read_child_list(pid: int) -> bytes:
    return _read_list("proc_listpids", _PROC_PPID_ONLY, pid)


def _read_list(function_name: str, *arguments: object) -> bytes:
    """A list that fills its buffer may be truncated, so it is read again into a larger one."""
    function, size_bytes = getattr(_libc, function_name), 1024
    while True:
        entries = ctypes.create_string_buffer(size_bytes)
        if (used_bytes := function(*arguments, entries, size_bytes)) < size_bytes:
            return entries.raw[: max(0, used_bytes)]
        size_bytes *= 4
