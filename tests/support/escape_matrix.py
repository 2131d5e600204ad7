"""The escape matrix: each kind of descendant against each teardown trigger."""

import os
import signal
import subprocess

from . import LEASH, TIMEOUT_SECONDS, build_program_command
from .processes import ProcessMonitor, get_parent_pid

DESCENDANT_KINDS = (
    "exit-on-term",
    "ignore-term",
    "group",
    "setsid",
    "daemon",
    "daemon-no-env",
    "daemon-retitled",
    "fork-on-term",
)
TEARDOWN_TRIGGERS = (
    "owner killed",
    "owner's group killed",
    "owner killed behind sh",
    "SIGTERM to wrapper",
    "SIGKILL to wrapper",
    "adapter exits",
    "adapter killed",
    "keeper killed",
    "wrapper killed, then reap",
)


def start_owner(process_monitor, command, **popen_options):
    """Start `command` under `owner.py`. Return the owner's Popen and a handle to its child."""
    pipe = subprocess.PIPE
    owner = subprocess.Popen(
        build_program_command("owner", *command),
        stdin=pipe,
        stdout=pipe,
        start_new_session=True,
        **popen_options,
    )
    process_monitor.enter_context(owner)
    return owner, process_monitor.open_process(int(owner.stdout.readline()))


def kill_owner_and_wrapper(owner, front, keeper):
    """Kill the owner, front and keeper so that none of them can start a teardown."""
    front.stop()
    keeper.stop()
    keeper.kill()
    front.kill()
    owner.kill()
    owner.wait()


def run_escape_case(prefix, kind, trigger, timeout_seconds=TIMEOUT_SECONDS, **popen_options):
    """Return whether `trigger` terminates a `kind` descendant, its adapter and the wrapper.

    `prefix` is the wrapper's argv prefix.
    """
    with ProcessMonitor() as process_monitor:
        command = [*prefix, *process_monitor.build_tree_command("exit-on-term", kind)]
        if trigger == "owner killed behind sh":
            command = ["sh", "-c", '"$@"; exit', "sh", *command]
        owner, wrapper = start_owner(
            process_monitor, command, stderr=subprocess.DEVNULL, **popen_options
        )
        adapter, descendant = process_monitor.accept_tree("exit-on-term", kind)
        match trigger:
            case "owner killed" | "owner killed behind sh":
                owner.kill()
            case "owner's group killed":
                os.killpg(owner.pid, signal.SIGKILL)
            case "SIGTERM to wrapper":
                wrapper.send_signal(signal.SIGTERM)
            case "SIGKILL to wrapper":
                wrapper.kill()
            case "adapter exits":
                adapter.send_command("exit 0")
            case "adapter killed":
                adapter.kill()
            case "keeper killed":
                process_monitor.open_process(get_parent_pid(adapter.pid)).kill()
            case "wrapper killed, then reap":
                keeper = process_monitor.open_process(get_parent_pid(adapter.pid))
                wrapper.stop(), keeper.kill(), wrapper.kill()
                subprocess.run([LEASH, "reap"], stdout=subprocess.DEVNULL, **popen_options)
        return (
            descendant.wait_for_termination(timeout_seconds)
            and adapter.wait_for_termination(timeout_seconds)
            and wrapper.wait_for_exit(timeout_seconds)
        )
