"""Drivers for real programs on a `Machine`.

A `runner` parameter is a `Session` (the agent runs the command) or the `Machine` (the user does).
"""

import os
import shlex
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import TIMEOUT_SECONDS, build_program_command
from .processes import wait_until, wait_until_readable

NOBODY_UID = 65534


def connect_client(machine, address):
    """Connect from outside any session. `address` is a socket path or (host, port)."""
    if isinstance(address, tuple):
        return machine.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
    client = machine.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(TIMEOUT_SECONDS)
    client.connect(str(address))
    return client


def send_request(client, request):
    try:
        client.sendall(request)
        return client.recv(4096)
    except ConnectionError:
        return b""


def build_detached_saver_command(mode):
    saver_command = shlex.join(build_program_command("saver", mode, "notes"))
    return f"setsid -f {saver_command}; until [ -e notes ]; do sleep 0.01; done"


def has_saved(machine):
    return (machine.home / "notes").read_bytes().endswith(b"saved")


class Redis:
    def __init__(self, machine, port=6379):
        self.machine, self.port = machine, port
        self.socket = machine.home / f"redis-{port}.sock"
        self.cli = f"redis-cli -p {port}"
        self._dump_path = machine.home / f"{port}.rdb"
        machine.callback(self._dump_path.unlink, missing_ok=True)

    def build_start_command(self):
        options = (
            f"--port {self.port} --unixsocket {self.socket} --dbfilename {self._dump_path.name}"
        )
        wait_command = f"until {self.cli} ping 2>&1 | grep -q PONG; do sleep 0.02; done"
        return f"redis-server --daemonize yes --dir {self.machine.home} {options} && {wait_command}"

    def start(self, runner):
        runner.run(self.build_start_command())
        return self

    def build_fill_command(self, keys, size_bytes):
        """Return a shell command that stores `keys` incompressible values of `size_bytes`."""
        generator = shlex.join(build_program_command("redis_data", keys, size_bytes))
        return f"{generator} | {self.cli} --pipe"

    def build_slow_fill_command(self):
        """Return a shell command that stores 2,500 keys, which take at least 2.5 s to save."""
        delay = f"{self.cli} config set rdb-key-save-delay 1000"
        return f"{delay} && {self.build_fill_command(2500, 10_000)}"

    def connect_client(self, address=None):
        """Connect to `address`, by default the TCP port, and verify the connection."""
        client = connect_client(self.machine, address or ("127.0.0.1", self.port))
        assert self.is_responding(client)
        return client

    def is_responding(self, client):
        return send_request(client, b"PING\r\n") == b"+PONG\r\n"

    def count_keys(self):
        """Return the key count, restarting the server if necessary; then shut it down."""
        if self.machine.run_unchecked(f"{self.cli} ping")[0]:
            self.start(self.machine)
        count = int(self.machine.run(f"{self.cli} dbsize"))
        self.machine.run(f"{self.cli} shutdown nosave")
        return count


class Nginx:
    _CONFIG = """
        pid nginx.pid;
        events {}
        http {
            access_log off;
            client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
            uwsgi_temp_path tmp; scgi_temp_path tmp;
            server { listen 127.0.0.1:8080; return 204; }
        }
    """

    def __init__(self, machine):
        self.machine = machine
        (machine.home / "nginx.conf").write_text(self._CONFIG)

    def start(self, runner):
        runner.run(f"nginx -p {self.machine.home} -c nginx.conf -e stderr")
        with self.connect_client():  # proves that the worker has started
            return self

    def connect_client(self):
        client = connect_client(self.machine, ("127.0.0.1", 8080))
        assert self.is_responding(client)
        return client

    def is_responding(self, client):
        return send_request(client, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").startswith(
            b"HTTP/1.1 204"
        )


class Postgres:
    """A cluster that runs as `nobody`, because PostgreSQL refuses to run as root."""

    psql = "psql -XAtq -h 127.0.0.1 -U nobody postgres"

    def __init__(self, machine):
        self.machine = machine
        (data := machine.home / "pg").mkdir()
        os.chown(data, NOBODY_UID, NOBODY_UID)
        machine.callback(shutil.rmtree, data, ignore_errors=True)
        as_nobody = f"setpriv --reuid {NOBODY_UID} --regid {NOBODY_UID} --clear-groups"
        self._pg_ctl = f"{as_nobody} {os.path.realpath(shutil.which('pg_ctl'))} -D {data}"
        machine.run(f"{self._pg_ctl} init -o '--no-sync --auth trust -U nobody'")

    def start(self, runner):
        runner.run(f"{self._pg_ctl} start -o '-k {self.machine.home}/pg'")
        return self

    def query(self, runner, sql):
        return runner.run(f"{self.psql} -c {shlex.quote(sql)}")


class Emacs:
    def __init__(self, machine):
        self.machine = machine

    def start(self, runner):
        runner.run("emacs -Q --daemon")
        return self

    def insert_text(self, text):
        self.machine.run(f'emacsclient -e \'(with-current-buffer "*scratch*" (insert "{text}"))\'')

    def read_buffer(self):
        form = '(with-current-buffer "*scratch*" (buffer-string))'
        return self.machine.run_unchecked(f"emacsclient -e '{form}'")[1]


class Pm2:
    def __init__(self, machine):
        self.machine = machine
        machine.env |= {"PM2_DISCRETE_MODE": "true", "PM2_DISABLE_VERSION_CHECK": "true"}

    def start_app(self, runner, name):
        path, argument = self.machine.build_sleep_command(name).split()
        runner.run(f"pm2 start {path} --interpreter none -- {argument}")
        return self.machine.wait_for_process(name)


def start_display(machine):
    """Start Xvfb, and set DISPLAY in `machine.env`."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "640x480x24"]
    server = machine.start(command, stdout=subprocess.PIPE, text=True)
    assert wait_until_readable(server.stdout)
    machine.env["DISPLAY"] = f":{int(server.stdout.readline())}"


class Browser:
    """Chromium as the default browser, and an HTTP server whose pages send heartbeats."""

    _PAGE = b"<script>setInterval(() => fetch(location.pathname + '/beat'), 200)</script>"

    def __init__(self, machine):
        self.command = "chromium --no-first-run" + " --no-sandbox" * (os.geteuid() == 0)
        self._heartbeats = heartbeats = {}

        class PageHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/html\r\n\r\n")
                if self.path.endswith("/beat"):
                    heartbeats[self.path.split("/")[1]].release()
                else:
                    self.wfile.write(Browser._PAGE)

        self._server = machine.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), PageHandler))
        self._server.handle_error = lambda *_: None  # tests kill browsers during requests
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        machine.callback(self._server.shutdown)
        (applications := machine.home / ".local/share/applications").mkdir(parents=True)
        (applications / "browser.desktop").write_text(
            f"[Desktop Entry]\nType=Application\nName=Browser\nExec={self.command} %U\n"
        )
        (machine.home / ".config").mkdir()
        machine.run("xdg-mime default browser.desktop x-scheme-handler/http")

    def register_page(self, page):
        self._heartbeats[page] = threading.Semaphore(0)
        return f"http://127.0.0.1:{self._server.server_port}/{page}"

    def is_page_open(self, page, timeout_seconds=TIMEOUT_SECONDS):
        """Return whether `page` sends two heartbeats; the first may have been in flight."""
        self._heartbeats[page] = heartbeats = threading.Semaphore(0)
        return heartbeats.acquire(timeout=timeout_seconds) and heartbeats.acquire(
            timeout=timeout_seconds
        )


def attach_terminal(machine, command):
    """Run a multiplexer's attach `command`; return the terminal once its shell responds."""
    terminal = machine.open_terminal(command)
    terminal.expect(r"ready>|[#$] ")
    type_command(machine, terminal, "true")
    return terminal


def type_command(machine, terminal, command):
    """Type `command` into `terminal`, and wait until the shell has executed it."""
    (marker_path := machine.home / "done").unlink(missing_ok=True)
    terminal.send(f"{command}\r: >{marker_path}\r")

    def has_completed():
        if wait_until_readable(terminal.child_fd, 0):  # a full pty buffer would block the client
            terminal.read_nonblocking(65536)
        return marker_path.exists()

    wait_until(has_completed)
