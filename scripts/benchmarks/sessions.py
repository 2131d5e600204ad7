"""The controller through `serve`: compared with acpx's runtime, and by method."""

import gc
import itertools
import json
import os
import subprocess
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

import psutil

from leash_controller import Message, Row
from leash_controller.storage.history import HistoryEntry
from leash_controller.storage.repository import Conversation, SessionRepository
from leash_launcher import State
from support import LEASH, REPOSITORY_ROOT, build_agent_command
from support.gateway import Gateway

from .measure import (
    format_ratio,
    measure_call_ms,
    measure_wakeups_per_second,
    print_table,
    sample_medians,
)


@dataclass(frozen=True)
class Workload:
    session_count: int
    row_count: int
    message_count: int
    chunk_count: int

    def __str__(self):
        return (
            f"{self.session_count:,} sessions, {self.row_count:,} rows, "
            f"{self.message_count:,} messages, {self.chunk_count:,} chunks"
        )


WORKLOADS = (Workload(20, 1000, 100, 5000), Workload(200, 10_000, 1000, 50_000))
LIST_ROW_COUNTS = (1000, 100_000)
OWNED_ROW_COUNT = 150
COMPARISON_ROUND_COUNT = 15
STARTUP_ROUND_COUNT = 11
ACPX_RUNTIME_PATH = REPOSITORY_ROOT / ".tools/node_modules/acpx/dist/runtime.js"
SESSION_KEY, REQUESTER_KEY = "agent:a:acp:0", "agent:a:main"
ACCESS = {"requesterSessionKey": REQUESTER_KEY}


def report_acpx_comparison(scratch_directory):
    if not ACPX_RUNTIME_PATH.exists():
        print("(acpx is not installed in .tools)")
        return
    command = [
        *("node", REPOSITORY_ROOT / "scripts/support/controllers.mjs", ACPX_RUNTIME_PATH, LEASH),
        *(scratch_directory, str(COMPARISON_ROUND_COUNT), *build_agent_command()),
    ]
    env = os.environ | {"HOME": str(scratch_directory)}
    samples_ms = json.loads(subprocess.check_output(command, env=env))
    rows = []
    for step in samples_ms["acpx"]:
        acpx_ms, *leash_times_ms = (float(median(each[step])) for each in samples_ms.values())
        rows.append([step, acpx_ms])
        for time_ms in leash_times_ms:
            rows[-1] += [time_ms, format_ratio(time_ms, acpx_ms)]
    print_table("Controller, ms", ["", "acpx runtime", "`serve`", "ratio", "plugin", "ratio"], rows)


def report_method_latency(scratch_directory):
    gc.disable()  # or the times would include this client's collections of received updates
    columns = [
        measure_workload(scratch_directory / str(index), workload)
        for index, workload in enumerate(WORKLOADS)
    ]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table("Methods of `serve`, ms", ["", *WORKLOADS], rows)
    report_resume_latency(scratch_directory / "resume")
    report_cascade_latency(scratch_directory / "cascade")
    report_discard_scaling(scratch_directory / "discard")


def report_list_scaling(scratch_directory):
    samplers = {}
    with ExitStack() as stack:
        for row_count in LIST_ROW_COUNTS:
            state_directory = scratch_directory / str(row_count)
            populate_store(state_directory, row_count, message_count=0)
            gateway = stack.enter_context(Gateway(state_directory))
            samplers[row_count] = partial(measure_request_ms, gateway, "sessions.list", **ACCESS)
        small_ms, large_ms = sample_medians(200, samplers).values()
    header = [*(f"{row_count:,} rows" for row_count in LIST_ROW_COUNTS), "ratio"]
    row = [small_ms, large_ms, format_ratio(large_ms, small_ms)]
    print_table("A page of 100 rows with `tree` visibility, ms", header, [row])


def report_resume_latency(state_directory):
    with Gateway(state_directory, "--idle-timeout", "0") as gateway:
        gateway.ensure_session(SESSION_KEY, build_agent_command("resume"))

        def measure_turn_ms():
            gateway.read_event("asleep")
            return measure_call_ms(gateway.run_turn, SESSION_KEY, "hi")

        medians_ms = sample_medians(9, {"median": measure_turn_ms})
    print_table("A turn that resumes a suspended session, ms", medians_ms, [medians_ms.values()])


def report_cascade_latency(state_directory):
    """The tree has 4, 16 and 80 sessions on its three levels."""
    owner_keys = [REQUESTER_KEY] * 4
    owner_keys += [f"k{n % 4}" for n in range(16)] + [f"k{4 + n % 16}" for n in range(80)]
    command = build_agent_command("ignore-term")
    with Gateway(state_directory) as gateway:
        measure_close_ms = partial(measure_request_ms, gateway, "closeSession")
        gateway.ensure_session(SESSION_KEY, command)
        single_ms = measure_close_ms(sessionKey=SESSION_KEY)
        for index, owner_key in enumerate(owner_keys):
            gateway.ensure_session(f"k{index}", command, spawnedBy=owner_key)
        cascade_ms = measure_close_ms(sessionKey=REQUESTER_KEY, cascade=True)
    header = ["one session", "a cascade over 100, on three levels", "ratio"]
    row = [single_ms, cascade_ms, format_ratio(cascade_ms, single_ms)]
    print_table("Closing agents that ignore EOF and SIGTERM, ms", header, [row])


def report_discard_scaling(scratch_directory):
    rows = [
        [str(count), *measure_discard(scratch_directory / str(count), count)] for count in (20, 200)
    ]
    header = ["sessions", "ms", "written, MB", "slowest turn of another session, ms"]
    print_table("A cascade that discards live sessions", header, rows)


def measure_discard(state_directory, session_count):
    """Each session has 5 kB of history. Another one runs a turn every 20 ms meanwhile."""
    with Gateway(state_directory) as gateway:
        for key in (*map(str, range(session_count)), SESSION_KEY):
            owner_key = None if key == SESSION_KEY else REQUESTER_KEY
            gateway.ensure_session(key, build_agent_command(), spawnedBy=owner_key)
            gateway.run_turn(key, "big 5000")
        read_counters = psutil.Process(gateway.process.pid).io_counters
        start_bytes, start_time, turns_ms = read_counters().write_chars, time.perf_counter(), []
        options = {"cascade": True, "discardPersistentState": True}
        request_id = gateway.send("closeSession", sessionKey=REQUESTER_KEY, **options)
        while not gateway.has_response(request_id):
            time.sleep(0.02)
            turns_ms.append(measure_call_ms(gateway.run_turn, SESSION_KEY, "hi"))
        assert len(gateway.read_response(request_id)["children"]) == session_count
        elapsed_ms = (time.perf_counter() - start_time) * 1000
        return elapsed_ms, (read_counters().write_chars - start_bytes) / 1e6, max(turns_ms)


def populate_store(state_directory, row_count, message_count):
    """REQUESTER_KEY owns about OWNED_ROW_COUNT evenly spaced rows, and SESSION_KEY."""
    with State(state_directory) as state, closing(SessionRepository(state)) as repository:
        for index in range(row_count):
            is_owned = index % (row_count // OWNED_ROW_COUNT) == 0
            owner_key = REQUESTER_KEY if is_owned else f"agent:b:{index // 9}"
            repository.register_row(Row(f"agent:b:subagent:{index}", spawned_by=owner_key))
        row = Row(SESSION_KEY, spawned_by=REQUESTER_KEY)
        token = repository.acquire_token(row, "", Conversation(), Conversation())
        message = Message("agent", "word " * 200, 0)
        entries = [HistoryEntry(str(index), message) for index in range(message_count)]
        repository.save_entries(token, entries)


def measure_workload(state_directory, workload):
    """Return one column of the methods table, by row name."""
    populate_store(state_directory, workload.row_count, workload.message_count)
    results = measure_startup(state_directory)
    with Gateway(state_directory) as gateway:
        handles = [
            gateway.ensure_session(
                f"agent:a:acp:{n}", build_agent_command(), spawnedBy=REQUESTER_KEY, terminal=True
            )
            for n in range(workload.session_count)
        ]
        results |= measure_session_methods(gateway, handles[0]["leaseId"])
        results |= measure_agent_methods(gateway, payload_bytes=workload.chunk_count * 20)
        results |= measure_cascade(gateway, child_count=workload.session_count // 2)
        results |= measure_turn_methods(gateway, workload.chunk_count)
        thread_ids = [thread.id for thread in psutil.Process(gateway.process.pid).threads()]
        results["idle wake-ups/s"] = measure_wakeups_per_second(thread_ids)
        results["RSS after all methods, MB"] = read_rss_mb(gateway)
        results["EOF on stdin to exit"] = measure_call_ms(gateway.process.communicate)
    return results


def measure_startup(state_directory):
    """Return the medians of the time from spawning `serve` to its first response, and its RSS."""
    rss_samples_mb = []

    def measure_first_response_ms():
        start_time = time.perf_counter()
        with Gateway(state_directory) as gateway:
            gateway.call("reapStartupOrphans")
            elapsed_ms = (time.perf_counter() - start_time) * 1000
            rss_samples_mb.append(read_rss_mb(gateway))
            gateway.process.communicate()
        return elapsed_ms

    samplers = {"start to first response": measure_first_response_ms}
    results = sample_medians(STARTUP_ROUND_COUNT, samplers)
    return results | {"RSS at first response, MB": median(rss_samples_mb)}


def measure_session_methods(gateway, lease_id):
    measure_ms = partial(measure_request_ms, gateway)
    measure_query_ms = partial(measure_ms, sessionKey=SESSION_KEY, **ACCESS)
    agent_command = build_agent_command()
    measure_ensure_ms = partial(measure_ms, "ensureSession", agentId="a", command=agent_command)
    # In each round, `closeSession` gets the key that `ensureSession` has just created.
    keys_to_create, keys_to_close = itertools.tee(f"k{index}" for index in itertools.count())
    samplers = {
        "`sessions.history`": partial(measure_query_ms, "sessions.history"),
        "`sessions.status`": partial(measure_query_ms, "sessions.status"),
        "`canSeeSessionRow`": partial(
            measure_ms, "canSeeSessionRow", row={"key": SESSION_KEY}, **ACCESS
        ),
        "`registerSession`": partial(measure_ms, "registerSession", row={"key": REQUESTER_KEY}),
        "`verifyOwnedTree`": partial(measure_ms, "verifyOwnedTree", leaseId=lease_id),
        "`reapStartupOrphans`": partial(measure_ms, "reapStartupOrphans"),
        "`ensureSession`, live": partial(measure_ensure_ms, sessionKey=SESSION_KEY),
        "`ensureSession`, new": lambda: measure_ensure_ms(sessionKey=next(keys_to_create)),
        "`closeSession`": lambda: measure_ms("closeSession", sessionKey=next(keys_to_close)),
    }
    return sample_medians(15, samplers)


def measure_agent_methods(gateway, payload_bytes):
    measure_ms = partial(measure_request_ms, gateway, sessionKey=SESSION_KEY)
    payload = {"text": "x" * payload_bytes}

    def send_request_from_agent(method, **params):
        request = {"method": method, "params": params}
        return gateway.send("agentRequest", sessionKey=SESSION_KEY, method="_call", params=request)

    def run_client_request():
        request_id = send_request_from_agent("_vendor")
        response = {"jsonrpc": "2.0", "id": gateway.read_notification()["id"], "result": payload}
        gateway.write(json.dumps(response).encode())
        gateway.read_response(request_id)

    def run_terminal():
        command = f"yes | head -c {payload_bytes}"
        handle = gateway.read_response(send_request_from_agent("terminal/create", command=command))
        for method in ("terminal/wait_for_exit", "terminal/output", "terminal/release"):
            gateway.read_response(send_request_from_agent(method, **handle))

    def measure_discard_ms():
        gateway.ensure_session("discarded", build_agent_command("delete"))
        gateway.run_turn("discarded", f"big {payload_bytes}")
        return measure_ms("closeSession", sessionKey="discarded", discardPersistentState=True)

    samplers = {
        "`setMode`": partial(measure_ms, "setMode", modeId="plan"),
        "`setConfigOption`": partial(
            measure_ms, "setConfigOption", configId="model", value="large"
        ),
        "`agentRequest`": partial(measure_ms, "agentRequest", method="_echo", params=payload),
        "`clientRequest`": partial(measure_call_ms, run_client_request),
        "terminal, create to release": partial(measure_call_ms, run_terminal),
        "`closeSession`, discarding": measure_discard_ms,
    }
    return sample_medians(9, samplers)


def measure_cascade(gateway, child_count):
    def measure_close_ms():
        for index in range(child_count):
            gateway.ensure_session(f"child{index}", build_agent_command(), spawnedBy="parent")
        return measure_request_ms(gateway, "closeSession", sessionKey="parent", cascade=True)

    return sample_medians(3, {"`closeSession`, cascade": measure_close_ms})


def measure_turn_methods(gateway, chunk_count):
    measure_ms = partial(measure_request_ms, gateway, sessionKey=SESSION_KEY)

    def measure_cancel_ms():
        request_id = gateway.send("runTurn", sessionKey=SESSION_KEY, text="hold")
        gateway.read_notification()  # the turn has started
        elapsed_ms = measure_ms("cancelTurn")
        gateway.read_response(request_id)
        return elapsed_ms

    samplers = {
        "`cancelTurn`": measure_cancel_ms,
        "`sessions.send`": partial(measure_ms, "sessions.send", text="hi", **ACCESS),
        "`runTurn`, streaming": partial(measure_ms, "runTurn", text=f"stream {chunk_count}"),
    }
    return sample_medians(9, samplers)


def measure_request_ms(gateway, method, /, **params):
    """Afterwards it discards the notifications and events that `gateway` has received."""
    elapsed_ms = measure_call_ms(gateway.call, method, **params)
    gateway.notifications.clear()
    gateway.events.clear()
    return elapsed_ms


def read_rss_mb(gateway):
    return psutil.Process(gateway.process.pid).memory_info().rss / 1e6
