"""The state directory, which holds the leases, the databases and the generated wrappers."""

__lazy_modules__ = [
    "leash_launcher.acpx",
    "leash_launcher.lease",
    "leash_launcher.store.leases",
    "leash_process.model.identity",
    "os",
    "typing",
]

import os
import time
from typing import Self

from leash_process import LeashError, escape_unprintable, get_epoch_ms, system
from leash_process.model.entries import format_entries
from leash_process.model.identity import Host, Identity
from leash_process.request import LaunchRequest, hash_command, validate_command

from .acpx import OPEN_MARKER, find_session_record
from .files import path_exists, read_if_exists, write_atomically
from .lease import Lease
from .lease_files import LeaseFiles
from .store.leases import LeaseStore

MAX_SESSION_KEY_LENGTH = 1024


class StateDirectory:
    """All that a launch needs, which is everything but the database.

    `path` is a result of `resolve_state_directory`. The directory is created if it is missing.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            if not path_exists(f"{path}/."):
                os.makedirs(path, 0o700, exist_ok=True)
            is_private = system.is_private(path)
        except OSError as error:
            raise self._describe_error(error) from None
        if not is_private:
            raise LeashError(
                f"another user can write to the state directory {path}; "
                "make it yours with mode 700, or use another --state-dir"
            )
        self.wrapper_root = f"{path}/wrappers"
        self.files = LeaseFiles(f"{path}/leases")
        self._host: Host | None = None

    @property
    def host(self) -> Host:
        self._host = self._host or system.get_host()
        return self._host

    @property
    def instance_id(self) -> str:
        """It is read each time, since the directory may have been deleted and created again."""
        if instance_id := self._read_instance_file():
            return instance_id
        with State(self.path) as state:
            return state.store.read_instance_id()

    def create_lease(
        self,
        request: LaunchRequest,
        front: Identity | None = None,
        front_hash: str = "",
        depth: int = 0,
    ) -> None:
        """Write a lease for `request`, and set its ids and `report_fds` to the locked file.

        `front` is given if the caller itself becomes the front. The others are as in `Lease`.
        """
        validate_command(request.command)
        lease_id, instance_id = generate_lease_id(), self.instance_id
        entries = {
            "lease_id": lease_id,
            "gateway_instance_id": instance_id,
            "session_key": validate_session_key(request.session_key or f"run:{lease_id[:8]}"),
            "wrapper_root": self.wrapper_root,
            "wrapper_path": request.wrapper_path,
            "command_hash": hash_command(request.command),
            "program": escape_unprintable(system.get_basename(request.command[0])),
            "started_at": get_epoch_ms(),
            "since": system.get_ticks(),
            "host": self.host,
            "owner_pid": request.owner_pid or 0,
            "policy": request.policy,
            "root": front,
            "front_hash": front_hash,
            "depth": depth,
        }
        try:
            if front and request.owner_pid and (record := find_session_record(request.owner_pid)):
                entries |= {"record": record, "marker": OPEN_MARKER}
                # What the session's earlier leases retain must not expire while this one runs.
                record_entry = format_entries({"record": record})
                self.files.append_to_matching(record_entry, format_entries({"retainer": front}))
            request.report_fds = [self.files.create_file(lease_id, format_entries(entries))]
        except OSError as error:
            raise self._describe_error(error) from None
        request.lease_id, request.instance_id = lease_id, instance_id

    def can_verify(self, lease: Lease) -> bool:
        """False for a lease of another host, or one that was copied from another directory."""
        return self.host.can_verify(lease.host) and lease.wrapper_root == self.wrapper_root

    def is_expiry_due(self) -> bool:
        """`LeaseStore` keeps the due time as a file's mtime, so that this needs no database."""
        path = f"{self.path}/expiry"
        return path_exists(path) and system.syscalls.stat(path).st_mtime < time.time()

    def _read_instance_file(self) -> str:
        return read_if_exists(f"{self.path}/instance").decode().strip()

    def _describe_error(self, error: OSError) -> LeashError:
        return LeashError(
            f"cannot use the state directory {self.path} ({error.strerror}); "
            "check that it is writable and its disk has free space, or use --state-dir"
        )


class State(StateDirectory):
    """A state directory with its lease store open. Threads may share it.

    `directory` is as `--state-dir`, and `allow_degraded` as for `Database`. Raises LeashError if
    the store is corrupt or has a newer format.
    """

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, allow_degraded: bool = False
    ) -> None:
        super().__init__(resolve_state_directory(directory))
        instance_id = self._read_instance_file()
        self.store = LeaseStore(self.path, self.files, instance_id, self.can_verify, allow_degraded)
        self.pinned_wrapper_path = ""
        """The generated wrapper that this process launches; see `runtime.pin_wrapper`."""
        if instance_id:
            with self.store.database.skip_if_unavailable():
                self.store.read_instance_id()
            return
        try:
            write_atomically(f"{self.path}/instance", self.store.read_instance_id().encode())
        except OSError as error:
            if not allow_degraded:
                raise self._describe_error(error) from None

    def close(self) -> None:
        self.store.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


def resolve_state_directory(directory: str | os.PathLike[str] | None) -> str:
    """Return the real path of `directory`, or of the default state directory."""
    path = os.path.expanduser(
        directory or os.environ.get("ACP_LEASH_STATE_DIR") or f"{system.get_state_home()}/acp-leash"
    )
    if path.startswith("~"):
        raise LeashError(f"there is no home directory for {path}; set HOME, or use --state-dir")
    try:
        path = os.path.realpath(path)
        path.encode()  # Python cannot load the runtime's extension modules from any other path
    except UnicodeError:
        raise LeashError(f"the path {path} is not UTF-8; use another --state-dir") from None
    return path


def validate_session_key(key: str) -> str:
    if not (0 < len(key) <= MAX_SESSION_KEY_LENGTH and key.isprintable()):
        raise LeashError(
            f"a session key is 1 to {MAX_SESSION_KEY_LENGTH} printable characters, not {key[:60]!r}"
        )
    return key


def generate_lease_id() -> str:
    """Return a version 4 UUID. Importing `uuid` would add 3 ms to every launch."""
    digits = system.syscalls.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"
