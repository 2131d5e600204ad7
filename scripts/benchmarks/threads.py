"""The proxy's own cost, with 1,000 threads and 100,000 updates on the toy agent."""

import gc
import time
from contextlib import ExitStack

import psutil

from support import LEASH
from support.editor import Editor, build_proxy_command

from .measure import (
    measure_call_ms,
    measure_wakeups_per_second,
    poll_until,
    print_table,
    read_cpu_seconds,
    read_pss_mb,
    sample_medians,
    wait_until_childless,
)

AGENT_COMMAND = [LEASH, "agent"]
THREAD_COUNT = 1000
UPDATES_PER_TURN = 100
PROXY_HEADER = ["proxy's CPU time, s", "its PSS, MB", "its wake-ups/s afterwards"]


def report_thread_scaling(scratch_directory):
    gc.disable()  # or the times would include this client's collections of received updates
    header = ["", "bare, ms each", "`proxy`, ms each", *PROXY_HEADER]
    rows = [*measure_awake_threads(scratch_directory), *measure_suspension(scratch_directory)]
    gc.enable()
    print_table(f"{THREAD_COUNT:,} threads on the toy agent", header, rows)


class ProxyMeter:
    """Reads the proxy's own process, without its adapter, front and keeper."""

    def __init__(self, editor):
        self._process, self._cpu_seconds = psutil.Process(editor.process.pid), 0

    def read_cells(self):
        """Return the cells under PROXY_HEADER. The CPU time is that since the previous call."""
        poll_until(self._is_idle)
        wakeup_rate = measure_wakeups_per_second([x.id for x in self._process.threads()], 1)
        start_seconds, self._cpu_seconds = self._cpu_seconds, read_cpu_seconds([self._process])
        return f"{self._cpu_seconds - start_seconds:.2f}", read_pss_mb([self._process]), wakeup_rate

    def _is_idle(self):
        start_seconds = read_cpu_seconds([self._process])
        time.sleep(0.3)
        return read_cpu_seconds([self._process]) == start_seconds


def measure_awake_threads(directory):
    def open_thread(editor, _):
        session_ids[editor].append(editor.create_session(directory))

    def stream_updates(editor, index):
        editor.read_response(editor.send_prompt(session_ids[editor][index], prompt))
        assert len(editor.notifications) == UPDATES_PER_TURN
        editor.notifications.clear()
        editor.messages.clear()

    def close_thread(editor, index):
        editor.close_session(session_ids[editor][index])

    def build_sampler(step, editor):
        indices = iter(range(THREAD_COUNT))
        return lambda: measure_call_ms(step, editor, next(indices))

    prompt = f"stream {UPDATES_PER_TURN}"
    steps = {
        "Open": open_thread,
        f"A turn of {UPDATES_PER_TURN} updates": stream_updates,
        "Close": close_thread,
    }
    with ExitStack() as stack:
        commands = AGENT_COMMAND, build_proxy_command(AGENT_COMMAND)
        editors = [stack.enter_context(Editor(command)) for command in commands]
        session_ids, meter = {editor: [] for editor in editors}, ProxyMeter(editors[1])
        for editor in editors:
            editor.initialize()
        yield ["Start, with no thread", "", "", *meter.read_cells()]
        for name, step in steps.items():
            samplers = {editor: build_sampler(step, editor) for editor in editors}
            medians_ms = sample_medians(THREAD_COUNT - 1, samplers).values()  # and one warm-up
            yield [name, *(f"{value:.2f}" for value in medians_ms), *meter.read_cells()]
        for editor in editors:
            editor.process.communicate()


def measure_suspension(directory):
    with Editor(build_proxy_command(AGENT_COMMAND, "--idle-timeout", 1)) as editor:
        editor.initialize()
        session_ids = [editor.create_session(directory) for _ in range(THREAD_COUNT)]
        (meter := ProxyMeter(editor)).read_cells()
        for name in ("A turn and a suspension", "A resume, a turn and a suspension"):
            for session_id in session_ids:
                assert editor.run_prompt(session_id, "hello") == "hello"
            wait_until_childless(editor.process.pid)
            yield [name, "", "", *meter.read_cells()]
        editor.process.communicate()
