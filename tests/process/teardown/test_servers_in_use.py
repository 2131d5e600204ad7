"""A server is spared only while it has a client outside the session."""

import subprocess
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support import PYTHON
from support.machine import TEARDOWN_TRIGGERS
from support.processes import wait_until, wait_until_readable
from support.real_programs import Nginx, Postgres, Redis

pytestmark = [pytest.mark.needs("redis-server"), pytest.mark.private]
SHORT_LINGER = ("--linger", "2")


def wait_for_subscriber(redis, channel):
    wait_until(lambda: channel in redis.machine.run_unchecked(f"{redis.cli} pubsub channels")[1])


def start_subscriber(session, redis, channel):
    """Start a client in `session` that stays connected to `redis`."""
    session.run(f"{redis.cli} subscribe {channel} &")
    wait_for_subscriber(redis, channel)


def test_server_with_unix_socket_client_is_spared(machine):
    session = machine.start_session(*SHORT_LINGER)
    redis = Redis(machine).start(session)
    client = redis.connect_client(redis.socket)
    session.close()
    assert not session.keeper.wait_for_exit(3) and redis.is_responding(client)


@pytest.mark.parametrize(
    "protocol", ["HTTP/1.0", "HTTP/1.1"], ids=["server closes", "client closes"]
)
def test_polled_server_is_spared_until_polling_stops(machine, protocol):
    def poll_server():
        with closing(HTTPConnection("127.0.0.1", 8000)) as connection:
            connection.request("GET", "/")
            assert connection.getresponse().read()

    session = machine.start_session(*SHORT_LINGER)
    server_command = f"{PYTHON} -um http.server -b 127.0.0.1 -p {protocol} >log 2>&1"
    session.run(f"{server_command} & until grep -q Serving log; do sleep 0.05; done")
    poll_server()
    session.close()
    for _ in range(20):
        poll_server()
        time.sleep(0.2)
    assert session.wait_for_cleanup()


def test_server_without_keeper_survives_reap_if_its_client_reconnects(machine):
    session = machine.start_session("--linger", "3600")
    redis = Redis(machine).start(session)
    with redis.connect_client(redis.socket):
        session.close()
        session.keeper.kill()
    reap = machine.start("acp-leash reap", stderr=subprocess.PIPE, text=True)
    assert wait_until_readable(reap.stderr) and "waiting for redis-server" in reap.stderr.readline()
    client = redis.connect_client(redis.socket)
    assert reap.wait() == 0 and redis.is_responding(client)


@pytest.mark.parametrize("trigger", TEARDOWN_TRIGGERS)
def test_server_with_tcp_client_is_spared_for_every_trigger(machine, trigger):
    session = machine.start_session(*SHORT_LINGER)
    redis = Redis(machine).start(session)
    session.run(f"setsid -f {machine.build_sleep_command('leak')}")
    machine.wait_for_process("leak")
    client = redis.connect_client()
    session.trigger_teardown(trigger)
    assert redis.is_responding(client)
    wait_until(lambda: session.get_survivor_names() == {"redis-server"})
    machine.run("acp-leash reap")
    assert redis.is_responding(client)


def test_spared_server_saves_and_exits_after_client_disconnects(machine):
    session = machine.start_session(*SHORT_LINGER)
    redis = Redis(machine).start(session)
    client = redis.connect_client()
    session.close()
    assert redis.is_responding(client)
    machine.run(redis.build_slow_fill_command())
    client.close()
    assert session.wait_for_cleanup()
    assert redis.count_keys() == 2500 and session.get_disposition("redis-server") == "ended"


def test_reap_terminates_server_without_keeper_only_after_client_disconnects(machine):
    session = machine.start_session(*SHORT_LINGER)
    redis = Redis(machine).start(session)
    client = redis.connect_client()
    session.close()
    session.keeper.kill()
    machine.run("acp-leash reap")
    assert redis.is_responding(client)
    client.close()
    machine.run("acp-leash reap")
    assert session.wait_for_cleanup()


def test_client_in_other_session_spares_server_until_that_session_closes(machine):
    server_session, client_session = (
        machine.start_session(*SHORT_LINGER),
        machine.start_session(*SHORT_LINGER),
    )
    redis = Redis(machine).start(server_session)
    start_subscriber(client_session, redis, "updates")
    server_session.close()
    assert machine.run_unchecked(f"{redis.cli} publish updates message") == (0, "1")
    client_session.close()
    assert client_session.wait_for_cleanup() and server_session.wait_for_cleanup()


def test_mutually_connected_servers_of_closed_sessions_are_terminated(machine):
    sessions = machine.start_session(*SHORT_LINGER), machine.start_session(*SHORT_LINGER)
    servers = Redis(machine, 7000), Redis(machine, 7001)
    for session, server, peer in zip(sessions, servers, reversed(servers), strict=True):
        # The client is a descendant of the server, so it is spared whenever the server is.
        client_script = f"until {peer.cli} subscribe updates; do sleep 0.02; done"
        session.run(f"({client_script} & exec redis-server --port {server.port}) &")
    for server in servers:
        wait_for_subscriber(server, "updates")
    for session in sessions:
        session.close()
    assert all(session.wait_for_cleanup() for session in sessions)


@pytest.mark.parametrize("client_kind", ["owner", "agent", "disconnected"])
def test_server_without_external_client_is_terminated(machine, client_kind):
    session = machine.start_session(*SHORT_LINGER)
    redis = Redis(machine).start(session)
    match client_kind:
        case "owner":
            assert session.send_command("connect", redis.port, "PING\r\n") == "+PONG\r\n"
        case "agent":
            start_subscriber(session, redis, "updates")
        case "disconnected":
            redis.connect_client().close()
    session.close()
    assert session.wait_for_cleanup()


def test_spare_none_terminates_server_with_external_client(machine):
    session = machine.start_session("--spare", "none")
    redis = Redis(machine).start(session)
    client = redis.connect_client()
    session.close()
    assert not redis.is_responding(client) and session.wait_for_cleanup()


@pytest.mark.needs("nginx")
def test_client_of_nginx_worker_spares_master_too(machine):
    session = machine.start_session(*SHORT_LINGER)
    nginx = Nginx(machine).start(session)
    master, client = machine.wait_for_process("nginx"), nginx.connect_client()
    session.close()
    assert nginx.is_responding(client) and not master.wait_for_exit(0)
    client.close()
    assert session.wait_for_cleanup()


@pytest.mark.needs("pg_ctl", "psql")
def test_user_transaction_in_agent_postgresql_commits_after_close(machine):
    session = machine.start_session(*SHORT_LINGER)
    postgres = Postgres(machine).start(session)
    psql = machine.start(postgres.psql, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print("BEGIN; CREATE TABLE work AS SELECT 42; SELECT 'begun';", file=psql.stdin, flush=True)
    assert wait_until_readable(psql.stdout) and psql.stdout.readline() == "begun\n"
    session.close()
    assert psql.communicate("COMMIT; SELECT * FROM work;")[0] == "42\n"
    assert postgres.query(machine, "CHECKPOINT; SELECT * FROM work") == "42"


@pytest.mark.needs("pg_ctl", "psql")
def test_agent_client_of_user_postgresql_is_terminated(machine):
    postgres, session = Postgres(machine).start(machine), machine.start_session(*SHORT_LINGER)
    session.run(f"{machine.build_sleep_command('producer')} | setsid {postgres.psql} &")
    count_query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'psql'"
    wait_until(lambda: postgres.query(machine, count_query) == "2")
    session.close()
    assert session.get_survivor_names() == set() and session.wait_for_cleanup()
    wait_until(lambda: postgres.query(machine, count_query) == "1")
