"""Where PID 1 reaps no orphans, acpx loses no work, and `launch` adds no zombie."""

import shlex
import subprocess
import sys

import psutil
import pytest

from support import LEASH, REPOSITORY_ROOT, build_agent_command, build_program_command
from support.machine import get_process_names
from support.processes import wait_until

pytestmark = pytest.mark.private

UNSHARE_COMMAND = ["unshare", "--pid", "--fork", "--mount-proc"]
EMBEDDED_ACPX_SCRIPT = """
const [library, command] = process.argv.slice(1);
const acpx = await import(library);
const runtime = acpx.createAcpRuntime({
  cwd: process.cwd(),
  sessionStore: acpx.createFileSessionStore({ stateDir: "acpx" }),
  agentRegistry: acpx.createAgentRegistry({ overrides: { agent: command } }),
  permissionMode: "deny-all",
});
const handle = await runtime.ensureSession({ sessionKey: "s", agent: "agent", mode: "persistent" });
await runtime.close({ handle, reason: "done" });
console.log("closed");
setInterval(() => {}, 1e6);
"""
LAUNCH_LOOP_SCRIPT = """
import signal
from leash_launcher import State, launch
with State() as state:
    for _ in range(20):
        with launch(state, ["true"]) as started:
            started.process.wait()
print("finished", flush=True)
signal.pause()
"""


def start_container(machine, shell_command):
    """PID 1 is `sleep`, and has one zombie child by the time that `shell_command` starts."""
    wait_for_exec = "until grep -q sleep /proc/1/comm; do :; done"
    wait_for_zombie = "until grep -q zombie /proc/$pid/status; do :; done"
    script = f"{wait_for_exec} & pid=$!; ({wait_for_zombie}; {shell_command}) & exec sleep 1000 >&-"
    return machine.start([*UNSHARE_COMMAND, "sh", "-c", script], stdout=subprocess.PIPE, text=True)


@pytest.mark.needs("acpx", "node")
@pytest.mark.parametrize("init", ["sleep with a zombie", "embedded acpx"])
def test_acpx_close_keeps_a_save_in_progress_and_a_spared_job(machine, init):
    output_path = machine.home / "output"
    jobs = [
        f"setsid -f {machine.build_sleep_command('indexer')}",
        f"setsid -f {shlex.join(build_program_command('saver', 'writes', output_path))}",
        f"until test -e {output_path}; do sleep 0.01; done; sleep 0.6",  # a newer job is a hook
    ]
    script = f"({'; '.join(jobs)}) <&- >/dev/null 2>&1; exec {shlex.join(build_agent_command())}"
    (script_path := machine.home / "agent.sh").write_text(script)
    command = shlex.join([LEASH, "run", "--spare=indexer", "--", "sh", str(script_path)])
    if init == "embedded acpx":
        library = REPOSITORY_ROOT / ".tools/node_modules/acpx/dist/runtime.js"
        node = ["node", "--input-type=module", "-e", EMBEDDED_ACPX_SCRIPT, library, command]
        container = machine.start([*UNSHARE_COMMAND, *node], stdout=subprocess.PIPE, text=True)
    else:
        acpx = shlex.join(["acpx", "--agent", command, "exec", "hello"])
        container = start_container(machine, f"{acpx} >/dev/null; echo closed")
    assert container.stdout.readline() == "closed\n"
    assert "indexer" in get_process_names(machine.list_processes())
    wait_until(lambda: not machine.has_process_with_argument("writes"))
    assert output_path.read_bytes().endswith(b"saved")
    assert "indexer" in get_process_names(machine.list_processes())


def test_launch_adds_no_zombie(machine):
    container = start_container(machine, shlex.join([sys.executable, "-c", LAUNCH_LOOP_SCRIPT]))
    assert container.stdout.readline() == "finished\n"
    descendants = psutil.Process(container.pid).children(recursive=True)
    assert sum(process.status() == psutil.STATUS_ZOMBIE for process in descendants) == 1
