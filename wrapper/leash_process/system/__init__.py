"""All that differs between operating systems. Only `native` tests the platform besides this."""

__lazy_modules__ = [
    "leash_process.system.contract",
    "leash_process.system.portable",
    "leash_process.system.posix",
    *(f"{__name__}.posix.{n}" for n in ("backend", "execute", "front", "inspection", "signals")),
    "leash_process.system.windows",
    "leash_process.system.windows.front",
    "platform",
]

import sys
from platform import platform as describe_platform

from .contract import Launching, Meter, Processes, Samples, Streams

launching: Launching
meter: Meter
processes: Processes
samples: Samples
streams: Streams

if sys.platform == "win32":
    from os import _exit as exit_now
    from os import getpid
    from os.path import basename as get_basename

    from .portable import meter
    from .windows import launching, processes, samples, streams, syscalls
    from .windows.backend import (
        BACKEND,
        check_prerequisites,
        describe_signal_mechanism,
        evaluate_in_child,
        get_host,
        get_newest_identity,
        get_ticks,
        restore_default_sigpipe,
        set_process_title,
        set_tag,
    )
    from .windows.command_line import list_executable_candidates
    from .windows.execute import exec_command, get_caller_environment, spawn_in_background
    from .windows.files import (
        get_config_home,
        get_state_home,
        is_deleted,
        is_locked,
        is_private,
        is_regular_file,
        lock_file,
        open_inherited_descriptor,
        read_if_file,
        reserve_standard_descriptors,
    )
    from .windows.front import Front
    from .windows.pipes import wait_until_readable, write_if_possible, write_with_timeout
    from .windows.process_handle import get_identity, getppid, is_alive
    from .windows.signals import (
        SIGCONT,
        SIGKILL,
        SIGSTOP,
        SIGTERM,
        has_group,
        send_group_signal,
        send_signal,
    )

    OTHER_SYSTEM_PACKAGES = ("posix", "linux", "macos")
else:
    import posix as syscalls  # the functions of `os`, which costs 1 ms and 0.4 MB to import
    from posix import _exit as exit_now
    from posix import getpid, getppid

    from .posix import launching, samples, streams
    from .posix.backend import (
        BACKEND,
        check_prerequisites,
        describe_signal_mechanism,
        get_host,
        get_identity,
        get_newest_identity,
        get_ticks,
        is_alive,
        set_process_title,
        set_tag,
    )
    from .posix.execute import (
        exec_command,
        get_caller_environment,
        list_executable_candidates,
        restore_default_sigpipe,
    )
    from .posix.files import (
        get_basename,
        get_config_home,
        get_state_home,
        is_deleted,
        is_locked,
        is_private,
        is_regular_file,
        lock_file,
        open_inherited_descriptor,
        read_if_file,
        reserve_standard_descriptors,
        wait_until_readable,
        write_if_possible,
        write_with_timeout,
    )
    from .posix.front import Front, evaluate_in_child, spawn_in_background
    from .posix.inspection import meter, processes
    from .posix.signals import (
        SIGCONT,
        SIGKILL,
        SIGSTOP,
        SIGTERM,
        has_group,
        send_group_signal,
        send_signal,
    )

    OTHER_SYSTEM_PACKAGES = ("windows",)
    """The runtime copy omits these."""

# fmt: off
__all__ = [  # noqa: RUF022
    # Inspecting the system and its processes
    "BACKEND", "OTHER_SYSTEM_PACKAGES", "check_prerequisites", "describe_platform", "processes",
    "meter", "get_host", "get_ticks", "get_identity", "get_newest_identity", "is_alive", "getpid",
    "getppid",
    # Signals
    "SIGCONT", "SIGKILL", "SIGSTOP", "SIGTERM", "send_signal", "send_group_signal",
    "has_group", "describe_signal_mechanism", "restore_default_sigpipe",
    # Starting and holding processes
    "Front", "set_tag", "spawn_in_background", "evaluate_in_child", "exec_command", "exit_now",
    "get_caller_environment", "list_executable_candidates", "launching", "samples",
    "set_process_title",
    # Files and descriptors
    "syscalls", "streams", "wait_until_readable", "read_if_file", "write_if_possible",
    "write_with_timeout", "lock_file", "is_locked", "reserve_standard_descriptors",
    "open_inherited_descriptor", "get_basename", "is_private", "get_state_home", "get_config_home",
    "is_regular_file", "is_deleted",
]
# fmt: on
