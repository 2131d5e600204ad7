"""The properties of a process that psutil does not provide.

The offsets are those of <sys/proc_info.h>, <sys/sysctl.h> and <sys/resource.h>, which are the
same on arm64 and x86_64.
"""

from os import fsdecode
from struct import iter_unpack, unpack_from
from weakref import WeakValueDictionary

from ...model.evidence import ActivityCounters
from ...model.process import OpenFile
from ...model.sockets import Socket
from . import libc

_VNODE, _SOCKET, _PIPE = 1, 2, 6  # PROX_FDTYPE_*
_FLAVOR_AND_SIZE = {_VNODE: (2, 1200), _SOCKET: (3, 792), _PIPE: (6, 184)}
_FWRITE, _SO_ACCEPTCONN = 2, 2
_SOCKINFO_TCP, _SOCKINFO_UN, _TSI_S_ESTABLISHED = 2, 3, 4
_SIGHUP_BIT, _SIGTERM_BIT = 1 << 0, 1 << 14


class _SocketFile(OpenFile):
    socket: Socket


_socket_files: WeakValueDictionary[str, _SocketFile] = WeakValueDictionary()
"""By target. An entry lasts as long as a snapshot refers to it."""


def list_children(pid: int) -> list[int]:
    return [child_pid for (child_pid,) in iter_unpack("i", libc.read_child_list(pid))]


def read_signal_handling(pid: int) -> tuple[bool, bool]:
    """Return `Process.handles_sigterm` and `Process.ignores_sighup`."""
    info = libc.read_kinfo_proc(pid)
    ignored, caught = unpack_from("II", info, 232) if info else (0, 0)  # p_sigignore, p_sigcatch
    return bool(caught & _SIGTERM_BIT), bool(ignored & _SIGHUP_BIT)


def read_original_parent_pid(pid: int) -> int:
    """A debugger becomes the parent of a process that it attaches to. Returns 0 if none has."""
    info = libc.read_kinfo_proc(pid)
    return int(unpack_from("i", info, 44)[0]) if info else 0  # p_oppid


def read_pipe_handle(pid: int, fd: int) -> bytes:
    """It identifies this end. Unlike the target, it does not change when the reader closes."""
    return libc.read_descriptor_info(pid, fd, *_FLAVOR_AND_SIZE[_PIPE])[160:168]


def read_counters(pid: int) -> ActivityCounters:
    """Only writes to files count: ri_logical_writes, which includes those to the cache."""
    info = libc.read_rusage_info(pid)
    (stored_bytes,) = unpack_from("Q", info, 232) if info else (0,)
    return ActivityCounters(written_bytes=stored_bytes, stored_bytes=stored_bytes)


def read_open_files(pid: int) -> dict[int, OpenFile] | None:
    types = read_descriptor_types(pid)
    return {fd: file for fd in types if (file := _read_open_file(pid, fd, types[fd]))} or None


def read_descriptor_types(pid: int) -> dict[int, int]:
    return dict(iter_unpack("iI", libc.read_descriptor_list(pid)))


def read_pipe_or_socket(pid: int, fd: int) -> OpenFile | None:
    return _read_open_file(pid, fd, _PIPE) or _read_open_file(pid, fd, _SOCKET)


def read_sockets(targets: set[str]) -> dict[str, Socket]:
    """The kernel describes a socket only by PID and descriptor, so `read_open_files` caches it."""
    return {target: file.socket for target in targets if (file := _socket_files.get(target))}


def _read_open_file(pid: int, fd: int, fd_type: int) -> OpenFile | None:
    if fd_type not in _FLAVOR_AND_SIZE:
        return None
    if not (info := libc.read_descriptor_info(pid, fd, *_FLAVOR_AND_SIZE[fd_type])):
        return None
    is_writable = bool(unpack_from("I", info)[0] & _FWRITE)
    if fd_type == _VNODE:
        return OpenFile(_decode_string(info[176:]), is_writable)
    if fd_type == _PIPE:  # each end has a handle; the read end's is the target of both
        handle, peer_handle = unpack_from("QQ", info, 160)
        read_handle = peer_handle if is_writable and peer_handle else handle
        return OpenFile(f"pipe:[{read_handle}]", is_writable)
    target, socket = _parse_socket(info)
    file = _socket_files.setdefault(target, _SocketFile(target, is_writable=True))
    file.socket = socket
    return file


def _parse_socket(info: bytes) -> tuple[str, Socket]:
    """A TCP connection's targets consist of its ports, so that each end can derive its peer's."""
    handle, options, kind = unpack_from("Q20xh66xi", info, 160)
    target, is_listening = f"socket:[{handle}]", bool(options & _SO_ACCEPTCONN)
    address = peer_address = peer = ""
    if kind == _SOCKINFO_UN:
        (peer_handle,) = unpack_from("Q", info, 264)
        address, peer_address = _decode_string(info[282:535]), _decode_string(info[537:790])
        peer = f"socket:[{peer_handle}]" if peer_handle else ""
    elif kind == _SOCKINFO_TCP:
        remote, local = unpack_from("!H2xH", info, 264)
        address, peer_address = f"tcp:{local}", f"tcp:{remote}"
        if unpack_from("i", info, 344)[0] == _TSI_S_ESTABLISHED:
            target, peer = f"socket:[{local}-{remote}]", f"socket:[{remote}-{local}]"
    return target, Socket(
        address=address,
        is_listening=is_listening,
        is_connected=bool(peer),
        peer=peer,
        peer_address=peer_address,
    )


def _decode_string(field: bytes) -> str:
    return fsdecode(field.partition(b"\0")[0])
