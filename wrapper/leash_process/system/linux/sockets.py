"""The Unix and TCP sockets of this network namespace."""

import struct
import sys

from ...model.sockets import Socket, TcpRow, describe_tcp_sockets
from ...native import socket  # this runs between a scan and its signals
from .procfs import read_optional_file

_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 16, 4, 20
_NLM_F_REQUEST, _NLM_F_DUMP = 0x1, 0x300
_ALL_STATES = 2**32 - 1
_UDIAG_SHOW_NAME_AND_PEER, _UNIX_DIAG_NAME, _UNIX_DIAG_PEER = 5, 0, 2
_STATE_NAMES = {1: "ESTABLISHED", 6: "TIME_WAIT", 10: "LISTEN"}  # Unix sockets have these too


def query_sockets(targets: set[str]) -> dict[str, Socket]:
    found: dict[str, Socket] = {}
    for _ in range(2):  # one read can skip a socket, if an earlier one closes meanwhile
        if missing := targets - found.keys():
            found |= _read_unix_sockets(missing)
        if missing := targets - found.keys():
            found |= {target: s for target, s in read_tcp_sockets().items() if target in missing}
    return found


def read_tcp_sockets() -> dict[str, Socket]:
    """By `OpenFile.target`."""
    rows: list[TcpRow] = []
    for table in ("tcp", "tcp6"):
        for fields in map(bytes.split, read_optional_file(f"/proc/net/{table}").splitlines()[1:]):
            local, remote = ((field[:-5], int(field[-4:], 16)) for field in fields[1:3])
            state = _STATE_NAMES.get(int(fields[3], 16), "")
            rows.append((f"socket:[{int(fields[9])}]", local, remote, state))
    return describe_tcp_sockets(rows)


def _read_unix_sockets(targets: set[str]) -> dict[str, Socket]:
    messages, found = _dump_unix_sockets(), {}
    for target in targets & messages.keys():
        state, address, peer_inode = _parse_unix_socket(messages[target])
        peer = f"socket:[{peer_inode}]"
        found[target] = Socket(
            address=address,
            is_listening=_STATE_NAMES.get(state) == "LISTEN",
            is_connected=bool(peer_inode),
            peer=peer,
            peer_address=_parse_unix_socket(messages[peer])[1] if peer in messages else "",
        )
    return found


def _dump_unix_sockets() -> dict[str, bytes]:
    """Return the sock_diag(7) message of each, by target. /proc/net/unix does not show the peer.

    A query for one socket searches the whole table too, so that many of them would be quadratic.
    """
    request = struct.pack("B3x5I", socket.AF_UNIX, _ALL_STATES, 0, _UDIAG_SHOW_NAME_AND_PEER, 0, 0)
    flags = _NLM_F_REQUEST | _NLM_F_DUMP
    messages: dict[str, bytes] = {}
    netlink = socket.socket(_AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
    try:
        netlink.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, flags) + request)
        while True:
            response, offset = netlink.recv(65536), 0
            while offset < len(response):
                length, message_type = struct.unpack_from("IH", response, offset)
                if message_type != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return messages
                (inode,) = struct.unpack_from("I", response, offset + 20)
                if inode:  # a connection that has not been accepted has none
                    messages[f"socket:[{inode}]"] = response[offset : offset + length]
                offset += length
    finally:
        netlink.close()


def _parse_unix_socket(message: bytes) -> tuple[int, str, int]:
    """Return its state, its name, and its peer's inode or 0."""
    attributes, offset = {}, 32
    while offset < len(message):
        length, attribute_type = struct.unpack_from("HH", message, offset)
        attributes[attribute_type] = message[offset + 4 : offset + length]
        offset += (length + 3) & ~3
    name = attributes.get(_UNIX_DIAG_NAME, b"").rstrip(b"\0")
    (peer_inode,) = struct.unpack("I", attributes.get(_UNIX_DIAG_PEER, bytes(4)))
    return message[18], name.decode(sys.getfilesystemencoding(), "surrogateescape"), peer_inode
