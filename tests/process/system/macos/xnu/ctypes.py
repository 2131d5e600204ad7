"""macOS's C library. It fills in XNU's structures, declared here independently of libproc.py."""

import ctypes
import os
import socket
import struct
from ctypes import c_char, c_int, c_short, c_uint, c_uint64

from ..system.linux import machine, processes
from .os import is_zombie
from .select import list_children


def _define_structure(*fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


def _define_padding(size):
    return f"_{os.urandom(4).hex()}", c_char * size


# sys/proc_info.h
_FILE = ("fi_openflags", c_uint), ("fi_status", c_uint), ("fi_offset", c_uint64), _define_padding(8)
_STAT = "vinfo_stat", c_uint64 * 17
_Vnode = _define_structure(*_FILE, _STAT, _define_padding(16), ("vip_path", c_char * 1024))
_Pipe = _define_structure(
    *_FILE, _STAT, ("handle", c_uint64), ("peerhandle", c_uint64), _define_padding(8)
)
_SOCKET = (
    *(*_FILE, _STAT, ("soi_so", c_uint64), ("soi_pcb", c_uint64), ("type_to_family", c_int * 3)),
    *(("soi_options", c_short), ("linger_to_error", c_short * 7), ("soi_oobmark", c_uint)),
    *(("soi_rcv", c_uint * 6), ("soi_snd", c_uint * 6), ("soi_kind", c_int), _define_padding(4)),
)
_Tcp = _define_structure(
    *_SOCKET,
    ("fport", c_int),
    ("lport", c_int),
    _define_padding(72),
    ("state", c_int),
    _define_padding(444),
)
_Unix = _define_structure(
    *(*_SOCKET, ("conn_so", c_uint64), ("conn_pcb", c_uint64)),
    *(_define_padding(2), ("addr", c_char * 253), _define_padding(2), ("caddr", c_char * 253)),
)
# sys/resource.h and sys/sysctl.h
_Usage = _define_structure(
    _define_padding(16),
    ("before", c_uint64 * 27),
    ("logical_writes", c_uint64),
    _define_padding(56),
)
_Process = _define_structure(
    _define_padding(232), ("sigignore", c_uint), ("sigcatch", c_uint), _define_padding(408)
)

_FD_TYPES = {"/": 1, "s": 2, "p": 6}  # PROX_FDTYPE_*, by the first letter of a link in /proc
_KQUEUE = 5
_FLAVORS = {"/": 2, "s": 3, "p": 6}  # PROC_PIDFD*INFO


def _copy_out(data, buffer, size):
    data = bytes(data)[:size]
    ctypes.memmove(buffer, data, len(data))
    return len(data)


class CDLL:
    """libproc's calls return 0 where the system call fails (libsyscall, libproc.c)."""

    def __init__(self, name):
        assert name is None

    def gethostuuid(self, uuid, timeout):
        _copy_out(machine.get_host().machine_id.encode().ljust(16), uuid, 16)
        return 0

    def sysctlbyname(self, name, text, size, new, new_size):
        assert name == b"kern.bootsessionuuid"
        size._obj.value = _copy_out(
            machine.get_host().boot_id.encode() + b"\0", text, size._obj.value
        )
        return 0

    def sysctl(self, name, length, info, size, new, new_size):
        """kern_sysctl.c, `sysctl_prochandle`: for a missing process it succeeds, with no bytes."""
        assert (name[:3], length) == ([1, 14, 1], 4)
        process = processes.read_process(name[3])
        structure = b""
        if process:
            masks = {"sigignore": process.ignores_sighup, "sigcatch": process.handles_sigterm << 14}
            structure = _Process(**masks)
        size._obj.value = _copy_out(structure, info, size._obj.value)
        return 0

    def proc_pid_rusage(self, pid, flavor, info):
        assert flavor == 4 and ctypes.sizeof(info) >= ctypes.sizeof(_Usage)
        _copy_out(
            _Usage(logical_writes=processes.read_counters(pid).written_bytes),
            info,
            ctypes.sizeof(info),
        )
        return 0

    def proc_listpids(self, kind, parent_pid, entries, size):
        assert kind == 6
        return _copy_out(
            b"".join(struct.pack("i", pid) for pid in list_children(parent_pid)), entries, size
        )

    def proc_pidinfo(self, pid, flavor, argument, entries, size):
        assert flavor == 1
        files = {} if is_zombie(pid) else processes.read_open_files(pid) or {}
        entry_list = (
            struct.pack("iI", fd, _FD_TYPES.get(f.target[0], _KQUEUE)) for fd, f in files.items()
        )
        return _copy_out(b"".join(entry_list), entries, size)

    def proc_pidfdinfo(self, pid, fd, flavor, info, size):
        """proc_info.c: EBADF for a descriptor of another type, ENOMEM for too small a buffer."""
        try:
            target = os.readlink(link := f"/proc/{pid}/fd/{fd}")
            is_writable = bool(os.lstat(link).st_mode & 0o200)
        except OSError:
            return 0
        if _FLAVORS.get(target[0]) != flavor:
            return 0
        structure = {"/": _build_vnode_info, "p": _build_pipe_info, "s": _build_socket_info}[
            target[0]
        ](target, is_writable)
        structure.fi_openflags = 2 if is_writable else 1
        return _copy_out(structure, info, size) if size >= ctypes.sizeof(structure) else 0


def _parse_inode(target):
    return int(target.partition("[")[2][:-1] or 0)


def _build_vnode_info(target, is_writable):
    """The kernel may return another valid path, as with the prefix /System/Volumes/Data."""
    return _Vnode(vip_path=os.fsencode(f"/.{target}")[:1023])


def _build_pipe_info(target, is_writable):
    """sys_pipe.c, `fill_pipeinfo`: each end has a handle of its own."""
    handle = _parse_inode(target) * 2 + is_writable
    return _Pipe(handle=handle, peerhandle=handle ^ 1)


def _build_socket_info(target, is_writable):
    """socket_info.c, `fill_socketinfo`. Ports are in network order, in an int."""
    linux_socket = processes.read_sockets({target}).get(target)
    common = {
        "soi_so": _parse_inode(target),
        "soi_options": 2 * bool(linux_socket and linux_socket.is_listening),
    }
    if linux_socket is None:
        return _Unix(**common)
    if not linux_socket.address.startswith("tcp:"):
        names = {
            "addr": os.fsencode(linux_socket.address),
            "caddr": os.fsencode(linux_socket.peer_address),
        }
        return _Unix(soi_kind=3, conn_so=_parse_inode(linux_socket.peer), **common, **names)
    local, remote = (
        socket.htons(int(a[4:])) for a in (linux_socket.address, linux_socket.peer_address)
    )
    state = 4 if linux_socket.is_connected else 1 if linux_socket.is_listening else 5
    return _Tcp(soi_kind=2, lport=local, fport=remote, state=state, **common)


def __getattr__(name):
    return getattr(ctypes, name)
