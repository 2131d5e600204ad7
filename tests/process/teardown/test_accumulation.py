"""Processes, open leases and zombies do not accumulate over many sessions."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import TIMEOUT_SECONDS, build_program_command
from support.machine import RUN_PREFIX, Session, get_process_names
from support.processes import wait_until
from support.real_programs import Redis

pytestmark = pytest.mark.private


@pytest.mark.exclusive
@pytest.mark.needs("tmux", "redis-server")
def test_200_sessions_with_tmux_hook_job_and_polled_server_leave_no_process(machine):
    helper_command = machine.build_sleep_command("helper")

    def run_session(index):
        hook_command = f"setsid -f sh -c 'sleep 1; touch notes-{index}'"
        agent_command = build_program_command("shell_agent", hook_command)
        session = Session(machine, [*RUN_PREFIX, *agent_command])
        session.run(f"tmux -L team-{index} new-session -d {helper_command}")
        redis = Redis(machine, 7000 + index).start(session)
        session.run(f"nohup sh -c 'echo; sleep 2; touch result-{index}' >log-{index} &")
        redis.connect_client().close()
        session.close()
        redis.connect_client().close()
        session.owner.communicate(timeout=TIMEOUT_SECONDS)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(run_session, range(200)))
    psutil.wait_procs(machine.list_processes(), TIMEOUT_SECONDS * 2)
    assert get_process_names(machine.list_processes()) == set()
    assert machine.list_leases() == []
    assert [lease["state"] for lease in machine.list_leases("ps --all")] == ["closed"] * 200
    assert len(list(machine.home.glob("notes-*"))) == 200
    assert len(list(machine.home.glob("result-*"))) == 200


def test_non_reaping_pid_1_inherits_one_zombie_for_each_run(machine):
    run_loop = "for _ in $(seq 20); do acp-leash run -- true && echo ran; done"
    gateway_script = f"{run_loop}; exec {machine.build_sleep_command('gateway')} >&-"
    init_script = f"({gateway_script}) & exec sleep infinity >&-"
    command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", init_script]
    unshare = machine.start(command, stdout=subprocess.PIPE, text=True)
    assert [unshare.stdout.readline() for _ in range(20)] == ["ran\n"] * 20
    expected_names = {"unshare", "sleep", "gateway"}
    wait_until(lambda: get_process_names(machine.list_processes()) == expected_names)
    descendants = psutil.Process(unshare.pid).children(recursive=True)
    assert sum(process.status() == psutil.STATUS_ZOMBIE for process in descendants) <= 20
