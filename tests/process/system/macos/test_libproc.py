"""The evidence for dispositions, from real descriptors. On a Mac, this checks libproc's offsets."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from leash_process.system.portable import processes
from leash_process.system.posix.files import READER_CLOSED, wait_until_ready
from support import PYTHON


def describe_sockets(*sockets):
    """Return the `OpenFile.target` of each of this process's `sockets`, and each one's `Socket`."""
    files = processes.read_open_files(os.getpid())
    targets = [files[each.fileno()].target for each in sockets]
    descriptions = processes.read_sockets(set(targets))
    return targets, [descriptions[target] for target in targets]


def test_both_ends_of_a_pipe_have_the_same_target():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        write_end = processes.read_open_files(os.getpid())[cat.stdin.fileno()]
        read_end = processes.read_open_files(cat.pid)[0]
    assert write_end.target == read_end.target and write_end.target.startswith("pipe:")
    assert (write_end.is_writable, read_end.is_writable) == (True, False)


@pytest.mark.parametrize("mode", ["r", "a"])
def test_open_file_has_its_path_and_access_mode(tmp_path, mode):
    (path := tmp_path / "a é").touch()
    with open(path, mode) as file:
        open_file = processes.read_open_files(os.getpid())[file.fileno()]
    assert open_file.target.endswith(f"{tmp_path.name}/a é")
    assert open_file.is_writable == (mode == "a")


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET])
def test_each_end_of_a_connection_has_the_other_as_peer(family, process_monitor):
    is_unix = family == socket.AF_UNIX
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(f"{process_monitor.address}.2" if is_unix else ("127.0.0.1", 0))
        server.listen()
        client.connect(name := server.getsockname())
        with server.accept()[0] as accepted:
            targets, sockets = describe_sockets(server, accepted, client)
    listener, server_end, client_end = sockets
    expected_address = name if is_unix else f"tcp:{name[1]}"
    assert listener.address == server_end.address == client_end.peer_address == expected_address
    assert [each.is_listening for each in sockets] == [True, False, False]
    assert [each.is_connected for each in sockets] == [False, True, True]
    assert (client_end.peer, server_end.peer) == (targets[1], targets[2])


def test_descriptors_beyond_the_initial_buffer_are_listed(process_monitor):
    files = [process_monitor.enter_context(open(os.devnull)) for _ in range(200)]  # noqa: SIM115
    assert processes.read_open_files(os.getpid()).keys() >= {file.fileno() for file in files}


@pytest.mark.parametrize("handler", ["print", "signal.SIG_IGN", "signal.SIG_DFL"])
def test_handles_sigterm_is_true_only_with_a_handler(handler):
    code = f"import signal; signal.signal({signal.SIGTERM:d}, {handler}); input('.')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([PYTHON, "-ISc", code], **pipes) as child:
        child.stdout.read(1)
        assert processes.read_process(child.pid, 0).handles_sigterm == (handler == "print")


@pytest.mark.parametrize("handler", ["print", "signal.SIG_IGN", "signal.SIG_DFL"])
def test_ignores_sighup_is_true_only_with_sig_ign(handler):
    code = f"import signal; signal.signal({signal.SIGHUP:d}, {handler}); input('.')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([PYTHON, "-ISc", code], **pipes) as child:
        child.stdout.read(1)
        assert processes.read_process(child.pid, 0).ignores_sighup == ("IGN" in handler)


def test_write_counter_increases_after_a_write(tmp_path):
    initial_count = processes.read_counters(os.getpid()).written_bytes
    (tmp_path / "data").write_bytes(bytes(2**20))
    assert processes.read_counters(os.getpid()).written_bytes > initial_count


def test_zombie_keeps_its_identity():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        identity = processes.read_process(cat.pid).identity
        cat.stdin.close()
        cat.stdout.read()
        assert processes.read_process(cat.pid, 0).identity == identity


def test_snapshot_tolerates_processes_that_exit_during_the_read():
    fork_loop = [sys.executable, "-ISc", "import os\nfor _ in range(200): os.system('true')"]
    with subprocess.Popen(fork_loop) as parent:
        while parent.poll() is None:
            assert processes.take_snapshot(0, root_pids=[parent.pid]).by_pid.get(parent.pid)


def test_half_close_is_not_reported_as_reader_closed():
    local_end, peer_end = socket.socketpair()
    with local_end, peer_end:
        peer_end.shutdown(socket.SHUT_WR)
        assert not wait_until_ready(local_end.fileno(), READER_CLOSED)
        peer_end.close()
        assert wait_until_ready(local_end.fileno(), READER_CLOSED)


def test_importing_psutil_restores_the_lazy_import_settings():
    code = (
        "import sys; from leash_process.system.portable.processes import psutil\n"
        "print(sys.get_lazy_imports(), sys.get_lazy_imports_filter())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "normal None\n"
