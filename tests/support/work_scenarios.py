"""Scenarios in which a user's work depends on a process that an agent started.

Each function takes a `Machine` and a factory of `TriggeredSession`, closes one session, and returns
whether the work was completed or preserved. Before it returns, the user disconnects from every
server and quits every program that is spared indefinitely, so that no process may remain.
"""

import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

from . import REPOSITORY_ROOT, TIMEOUT_SECONDS, build_program_command
from .mock_model import CLAUDE, build_prompt, serve_mock_model
from .processes import wait_until, wait_until_readable
from .real_programs import (
    Browser,
    Emacs,
    Pm2,
    Postgres,
    Redis,
    attach_terminal,
    connect_client,
    send_request,
    start_display,
    type_command,
)
from .triggered_session import EXIT_TIMEOUT_SECONDS, LINGER_EXPIRY_SECONDS
from .work_inputs import serve_download, write_c_project, write_data_files, write_wheel

PROGRAMS_DIRECTORY = REPOSITORY_ROOT / "tests/programs"
SAVE_COMMAND = "printf saved >output"
TRAIN_COMMAND = f"nohup python {PROGRAMS_DIRECTORY}/trainer.py output >job.log 2>&1 &"
HTTP_PORT = 8000


class Scenario(NamedTuple):
    check_work: Callable
    required_programs: tuple[str, ...]


SCENARIOS = {}


def register_scenario(name, *required_programs):
    def register(check_work):
        SCENARIOS[name] = Scenario(check_work, required_programs)
        return check_work

    return register


# Session-end hooks


@register_scenario("attached hook")
def check_attached_hook(machine, start_session):
    return check_hook(start_session, f"sleep 3; {SAVE_COMMAND}")


@register_scenario("background hook")
def check_background_hook(machine, start_session):
    return check_hook(start_session, f"(sleep 3; {SAVE_COMMAND}) &")


@register_scenario("detached hook")
def check_detached_hook(machine, start_session):
    return check_hook(start_session, f"setsid -f sh -c 'sleep 3; {SAVE_COMMAND}'")


@register_scenario("Claude: plain hook", CLAUDE.program)
def check_claude_plain_hook(machine, start_session):
    return check_claude_hook(machine, start_session, f"sleep 1; {SAVE_COMMAND}")


@register_scenario("Claude: nohup hook", CLAUDE.program)
def check_claude_nohup_hook(machine, start_session):
    command = f"nohup sh -c 'sleep 3; {SAVE_COMMAND}' >/dev/null 2>&1 &"
    return check_claude_hook(machine, start_session, command)


def check_hook(start_session, command):
    session = start_session(build_program_command("shell_agent", command))
    session.run("true")
    return check_saved_output(session)


def check_claude_hook(machine, start_session, command):
    hook = {"type": "command", "command": command}
    settings = {"hooks": {"SessionEnd": [{"hooks": [hook]}]}}
    return check_saved_output(run_claude_turn(machine, start_session, "hello", settings))


def run_claude_turn(machine, start_session, prompt, settings=None):
    """Start the real Claude adapter on the mock model; return its session after one turn."""
    env = machine.enter_context(serve_mock_model(machine.home, settings))
    session = start_session([CLAUDE.program], env=env | machine.env)
    session.call_agent("initialize", protocolVersion=1)
    created = session.call_agent("session/new", cwd=str(machine.home), mcpServers=[])
    content = [{"type": "text", "text": prompt}]
    session.call_agent("session/prompt", sessionId=created["sessionId"], prompt=content)
    return session


# Daemons that save on SIGTERM


@register_scenario("Redis, 300 MB unsaved", "redis-server")
def check_redis_data(machine, start_session):
    session = start_session()
    redis = Redis(machine).start(session)
    session.run(redis.build_fill_command(keys=300, size_bytes=1_000_000))
    close_with_daemon(session, machine.wait_for_process("redis-server"))
    return redis.count_keys() == 300


@register_scenario("PostgreSQL unlogged table", "pg_ctl", "psql")
def check_postgres_unlogged_table(machine, start_session):
    """Crash recovery would truncate the table."""
    session = start_session()
    postgres = Postgres(machine).start(session)
    postgres.query(session, "CREATE UNLOGGED TABLE work AS SELECT generate_series(1, 100000)")
    close_with_daemon(session, machine.wait_for_process("postgres"))
    return postgres.start(machine).query(machine, "SELECT count(*) FROM work") == "100000"


@register_scenario("checkpoint after 4 s")
def check_delayed_checkpoint(machine, start_session):
    session = start_session()
    command = f"python {PROGRAMS_DIRECTORY}/graceful_worker.py checkpoint output"
    close_with_daemon(session, start_daemon(session, command))
    return has_saved_output(machine)


@register_scenario("socket flush for 3 s")
def check_socket_flush(machine, start_session):
    session = start_session()
    collector = machine.enter_context(socket.create_server(("127.0.0.1", 9000)))
    command = f"python {PROGRAMS_DIRECTORY}/graceful_worker.py flush 9000"
    close_with_daemon(session, start_daemon(session, command))
    if not wait_until_readable(collector, 0):
        return False
    with collector.accept()[0] as connection, connection.makefile("rb") as records:
        return records.read().endswith(b"saved")


@register_scenario("Node once(), nested", "node")
def check_node_daemon_under_nested_wrappers(machine, start_session):
    session = start_session(depth=2)
    command = f"node {PROGRAMS_DIRECTORY}/once_daemon.mjs output"
    close_with_daemon(session, start_daemon(session, command))
    return has_saved_output(machine)


def start_daemon(session, command):
    """Start `command` in the background, wait for its first output, and return its handle."""
    session.run(f"nohup {command} >job.log 2>&1 &")
    wait_for_output(session.machine, "job.log")
    arguments = shlex.split(command)[1:]
    [daemon] = [p for p in session.machine.list_processes() if p.cmdline()[1:] == arguments]
    return session.machine.open_process(daemon.pid)


def close_with_daemon(session, daemon):
    session.close()
    session.stop_daemon(daemon)


# Background jobs


@register_scenario("nohup pip install", "pip")
def check_pip_install(machine, start_session):
    session, wheel_path = start_session(), write_wheel(machine.home)
    session.run(f"nohup pip install --no-index --prefix env {wheel_path} &")
    wait_for_output(machine, "env/lib/*/site-packages/sample/*.py")
    return check_job_output(session, "env/lib/*/site-packages/sample-1.dist-info/INSTALLER")


@register_scenario("training run, 15 s")
def check_training_run(machine, start_session):
    session = start_session()
    session.run(TRAIN_COMMAND)
    wait_for_output(machine, "job.log")
    return check_saved_output(session)


@register_scenario("Claude: training run", CLAUDE.program)
def check_claude_training_run(machine, start_session):
    prompt = build_prompt(CLAUDE.build_shell_call(TRAIN_COMMAND))
    session = run_claude_turn(machine, start_session, prompt)
    wait_for_output(machine, "job.log")
    return check_saved_output(session)


@register_scenario("make", "make", "cc")
def check_make_build(machine, start_session):
    session = start_session()
    write_c_project(machine.home)
    session.run("make >job.log 2>&1 &")
    wait_for_output(machine, "*.o")
    return check_job_output(session, "app") and machine.run_unchecked("./app")[0] == 0


@register_scenario("tar and gzip pipeline", "tar", "gzip")
def check_archive_pipeline(machine, start_session):
    session = start_session()
    write_data_files(machine.home / "data")
    session.run("tar c data | gzip >data.tgz &")
    wait_for_output(machine, "data.tgz")
    return check_job_output(session, "data.tgz") and not machine.run_unchecked("tar df data.tgz")[0]


@register_scenario("rate-limited download", "curl")
def check_download(machine, start_session):
    session, content = start_session(), os.urandom(3_000_000)
    serve_download(machine, HTTP_PORT, content, bytes_per_second=200_000)
    session.run(f"nohup curl -s -o output http://127.0.0.1:{HTTP_PORT}/dataset &")
    wait_for_output(machine, "output")
    return check_job_output(session, "output") and (machine.home / "output").read_bytes() == content


@register_scenario("shell loop over files", "gzip")
def check_shell_loop(machine, start_session):
    """All of the work is done by short-lived children, at one file per second."""
    session = start_session()
    write_data_files(machine.home / "data", file_count=15)
    session.run(f"(for path in data/*; do gzip $path; sleep 1; done; {SAVE_COMMAND}) &")
    wait_for_output(machine, "data/*.gz")
    return check_saved_output(session) and not any(machine.home.glob("data/*.txt"))


@register_scenario("import into PostgreSQL", "pg_ctl", "psql")
def check_postgres_import(machine, start_session):
    """The agent starts both the job and its server, which does most of the work."""
    session = start_session()
    postgres = Postgres(machine).start(session)
    server = machine.wait_for_process("postgres")
    batch = "INSERT INTO work SELECT generate_series(1, 20000); SELECT pg_sleep(1);\n"
    script = f"CREATE TABLE work (n int);\n{batch * 14}\\! {SAVE_COMMAND}\n"
    (machine.home / "import.sql").write_text(script)
    session.run(f"nohup {postgres.psql} -v ON_ERROR_STOP=1 -f import.sql >job.log 2>&1 &")
    wait_for_output(machine, "job.log")
    psql = machine.wait_for_process("psql")
    session.close()
    assert psql.wait_for_exit(EXIT_TIMEOUT_SECONDS)
    session.stop_daemon(server)
    return has_saved_output(machine)


def wait_for_output(machine, pattern):
    """Wait until a file in the home directory that matches `pattern` is not empty."""
    machine.run(f"until find {pattern} -size +0 | grep -q .; do sleep 0.05; done")


def check_job_output(session, pattern):
    """Close `session`; return whether a match of `pattern` is written after the trigger."""
    session.close()
    session.wait_for_processes()
    return any(x.stat().st_mtime > session.trigger_time for x in session.machine.home.glob(pattern))


def check_saved_output(session):
    return check_job_output(session, "output") and has_saved_output(session.machine)


def has_saved_output(machine):
    return (path := machine.home / "output").exists() and path.read_text() == "saved"


# Servers with a client outside the session


@register_scenario("Redis with a client", "redis-server")
def check_shared_server(machine, start_session):
    session = start_session()
    redis = Redis(machine).start(session)
    with redis.connect_client(redis.socket) as client:
        session.close()
        session.wait_for_linger_expiry()
        return redis.is_responding(client)


@register_scenario("PostgreSQL transaction", "pg_ctl", "psql")
def check_postgres_transaction(machine, start_session):
    session = start_session()
    postgres = Postgres(machine).start(session)
    psql = machine.start(postgres.psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print("BEGIN; CREATE TABLE work AS SELECT 42; SELECT 'begun';", file=psql.stdin, flush=True)
    assert wait_until_readable(psql.stdout) and psql.stdout.readline() == "begun\n"
    session.close()
    session.wait_for_linger_expiry()
    return psql.communicate("COMMIT; SELECT * FROM work;")[0] == "42\n"


@register_scenario("http.server, polled")
def check_polled_server(machine, start_session):
    def poll_server():
        while is_http_server_responding():
            if session.trigger_time and time.time() > session.trigger_time + LINGER_EXPIRY_SECONDS:
                return True
            time.sleep(0.2)
        return False

    session = start_session()
    session.run(f"nohup python -m http.server {HTTP_PORT} >server.log 2>&1 &")
    wait_for_http_server()
    with ThreadPoolExecutor() as pool:
        all_requests_succeeded = pool.submit(poll_server)
        session.close()
        return all_requests_succeeded.result()


@register_scenario("vite with a client", "npm", "vite")
def check_vite_client(machine, start_session):
    """The client holds the hot-reload WebSocket, as a browser tab does."""
    scripts = {"dev": f"vite --host 127.0.0.1 --port {HTTP_PORT}"}
    (machine.home / "package.json").write_text(json.dumps({"scripts": scripts}))
    (machine.home / "index.html").write_text("<p>hello</p>")
    session = start_session()
    session.run("npm --no-update-notifier run dev >server.log 2>&1 &")
    wait_for_http_server()
    handshake = (
        b"GET / HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: vite-hmr\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with connect_client(machine, ("127.0.0.1", HTTP_PORT)) as client:
        assert send_request(client, handshake).startswith(b"HTTP/1.1 101")
        session.close()
        session.wait_for_linger_expiry()
        return is_http_server_responding()


def is_http_server_responding():
    connection = http.client.HTTPConnection("127.0.0.1", HTTP_PORT, timeout=TIMEOUT_SECONDS)
    with closing(connection), suppress(ConnectionError, http.client.HTTPException):
        connection.request("GET", "/")
        response = connection.getresponse()
        return response.status == 200 and bool(response.read())
    return False


def wait_for_http_server():
    wait_until(lambda: is_http_server_responding() or time.sleep(0.05))


# Programs that hold the user's state


@register_scenario("browser tabs", "chromium", "Xvfb", "xdg-open")
def check_browser_tabs(machine, start_session):
    start_display(machine)
    browser, session = Browser(machine), start_session()
    session.run(f"xdg-open {browser.register_page('agents')} &")
    assert browser.is_page_open("agents", TIMEOUT_SECONDS * 3)
    chromium = machine.wait_for_process("chromium")
    machine.run(f"{browser.command} {browser.register_page('users')}")  # delegates to `chromium`
    assert browser.is_page_open("users")
    session.close()
    session.wait_for_linger_expiry()
    is_open = not chromium.wait_for_exit(0) and browser.is_page_open("users")
    chromium.send_signal(signal.SIGTERM)
    return is_open


@register_scenario("Emacs buffer", "emacs")
def check_emacs_buffer(machine, start_session):
    session = start_session()
    emacs = Emacs(machine).start(session)
    emacs.insert_text("not yet saved")
    session.close()
    session.wait_for_linger_expiry()
    text = emacs.read_buffer()
    machine.run_unchecked("emacsclient -e '(kill-emacs)'")
    return "not yet saved" in text


@register_scenario("others' pm2 apps", "pm2")
def check_pm2_apps(machine, start_session):
    pm2, session, other_session = Pm2(machine), start_session(), start_session()
    session.run("pm2 ls")
    apps = pm2.start_app(other_session, "others-app"), pm2.start_app(machine, "users-app")
    session.close()
    session.wait_for_linger_expiry()
    are_running = not any(app.wait_for_exit(0) for app in apps)
    if are_running:
        machine.run("pm2 delete all")
    return are_running


@register_scenario("user's job from tmux", "tmux")
def check_tmux_job(machine, start_session):
    session = start_session()
    session.run("tmux -L work-1 new-session -d sh")
    terminal = attach_terminal(machine, "tmux -L work-1 attach")
    type_command(machine, terminal, f"env -i setsid -f {machine.build_sleep_command('users-job')}")
    job = machine.wait_for_process("users-job")
    session.close()
    session.wait_for_linger_expiry()
    is_running = not job.wait_for_exit(0)
    job.kill()
    machine.run_unchecked("tmux -L work-1 kill-server")
    return is_running


@register_scenario("watchman trigger", "watchman")
def check_watchman_trigger(machine, start_session):
    return check_daemon_state(
        start_session(),
        start_command="mkdir project && watchman watch project",
        store_command="watchman -- trigger project users-state '*.c' -- true",
        query_command="watchman --no-spawn trigger-list project",
        quit_command="watchman --no-spawn shutdown-server",
    )


@register_scenario("gpg-agent passphrase", "gpg", "gpg-connect-agent")
def check_gpg_passphrase(machine, start_session):
    machine.run("mkdir -m 700 .gnupg && echo allow-preset-passphrase >.gnupg/gpg-agent.conf")
    client, keygrip = "gpg-connect-agent --no-autostart", "A" * 40
    return check_daemon_state(
        start_session(),
        start_command="gpg-connect-agent /bye",
        store_command=f"{client} 'PRESET_PASSPHRASE {keygrip} -1 {b'users-state'.hex()}' /bye",
        query_command=f"{client} 'GET_PASSPHRASE --data --no-ask {keygrip} X X X' /bye",
        quit_command=f"{client} KILLAGENT /bye",
    )


@register_scenario("git credential cache", "git")
def check_git_credential(machine, start_session):
    def build_command(action, fields):
        return f"printf 'protocol=https\\n{fields}' | git credential-cache {action}"

    return check_daemon_state(
        start_session(),
        start_command=build_command("store", r"host=a.test\nusername=agent\npassword=x\n"),
        store_command=build_command("store", r"host=b.test\nusername=users-state\npassword=x\n"),
        query_command=build_command("get", r"host=b.test\n"),
        quit_command="git credential-cache exit",
    )


@register_scenario("ssh-agent -a key", "ssh-agent")
def check_ssh_key(machine, start_session):
    machine.env["SSH_AUTH_SOCK"] = f"{machine.home}/agent.sock"
    session = start_session()
    session.run("ssh-agent -a $SSH_AUTH_SOCK")
    ssh_agent = machine.wait_for_process("ssh-agent")
    machine.run("ssh-keygen -q -t ed25519 -N '' -C users-state -f key && ssh-add key")
    session.close()
    session.wait_for_linger_expiry()
    _, keys = machine.run_unchecked("ssh-add -l")
    ssh_agent.send_signal(signal.SIGTERM)
    return "users-state" in keys


def check_daemon_state(session, start_command, store_command, query_command, quit_command):
    """The agent runs `start_command`, and the user the others. The state is "users-state"."""
    machine = session.machine
    session.run(start_command)
    machine.run(store_command)
    assert "users-state" in machine.run(query_command)
    session.close()
    session.wait_for_linger_expiry()
    _, output = machine.run_unchecked(query_command)
    machine.run_unchecked(quit_command)
    return "users-state" in output
