"""The plugin's translation of `AcpRuntime`, on a real `serve`, without a Gateway."""

import json
import re
import subprocess
from contextlib import ExitStack
from urllib.parse import quote

import psutil
import pytest

from support import LEASH, REPOSITORY_ROOT, build_agent_command
from support.gateway import RpcError
from support.leash import Leash
from support.openclaw import INSTALL_DIRECTORY, PluginHost
from support.processes import wait_until

pytestmark = pytest.mark.needs("node")

KEY = "agent:mock:acp:1"
CANCELLED_EVENT = {"type": "done", "stopReason": "cancelled"}
PERMISSION_OPTIONS = [
    {"optionId": kind, "name": kind, "kind": kind}
    for kind in ("allow_always", "allow_once", "reject_once")
]


@pytest.fixture
def start_host(tmp_path):
    def start_host(*flags, env=None, **config):
        command, *args = build_agent_command(*flags)
        agent_env = {"TRAFFIC": str(tmp_path / "traffic")} | (env or {})
        agents = {"mock": {"command": command, "args": args, "env": agent_env}}
        return stack.enter_context(PluginHost(tmp_path, {"agents": agents} | config))

    with ExitStack() as stack:
        yield start_host


@pytest.fixture
def read_traffic(tmp_path):
    def read_traffic(method):
        entries = map(json.loads, (tmp_path / "traffic").read_text().splitlines())
        return [message.get("params") for name, message in entries if name == method]

    return read_traffic


@pytest.fixture
def leash(tmp_path, process_monitor):
    return Leash(tmp_path / "acp-leash", process_monitor)


def build_steps(*steps):
    return "do " + json.dumps([*steps, ["answer"]])


def request_permission(kind):
    params = {"toolCall": {"toolCallId": "t", "kind": kind}, "options": PERMISSION_OPTIONS}
    return build_steps(["call", "session/request_permission", params])


def test_updates_become_events(start_host):
    host = start_host()
    handle = host.ensure(KEY)
    thought = {"sessionUpdate": "agent_thought_chunk", "content": {"type": "text", "text": "Hm"}}
    call = {"toolCallId": "t", "title": "ls", "kind": "execute", "status": "pending"}
    update = {"sessionUpdate": "tool_call_update", "toolCallId": "t", "status": "completed"}
    steps = build_steps(
        ["report", thought],
        ["report", {"sessionUpdate": "tool_call"} | call],
        ["report", update | {"title": None}],
        ["report", {"sessionUpdate": "usage_update", "used": 1, "size": 9}],
        ["report", {"sessionUpdate": "plan", "entries": [{"content": "Go", "status": "pending"}]}],
        ["report", {"sessionUpdate": "unknown"}],
        ["notify", "_unknown/notification", {}],
        ["say", "a\u2028b"],
    )
    call |= {"type": "tool_call", "text": "ls"}
    assert host.call("runTurn", handle=handle, text=steps) == [
        {"type": "text_delta", "tag": "agent_thought_chunk", "stream": "thought", "text": "Hm"},
        call | {"tag": "tool_call"},
        call | {"tag": "tool_call_update", "status": "completed"},
        {"type": "status", "tag": "usage_update", "text": "usage updated: 1/9"}
        | {"used": 1, "size": 9},
        {"type": "status", "tag": "plan", "text": "plan updated\npending: Go"},
        {"type": "text_delta", "tag": "agent_message_chunk", "stream": "output"}
        | {"text": "a\u2028b"},
        {"type": "done", "stopReason": "end_turn"},
    ]
    host.call("stop")
    assert host.list_warnings() == []


def test_attachments_reach_an_agent_that_supports_them(start_host, read_traffic):
    host = start_host("image")
    handle = host.ensure(KEY)
    host.run_turn(handle, "look", attachments=[{"mediaType": "image/png", "data": "AAAA"}])
    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    assert read_traffic("session/prompt")[0]["prompt"] == [{"type": "text", "text": "look"}, image]
    for data, expected in ("AAAA", "does not support audio"), ("A" * 2**26, "the limit is"):
        attachments = [{"mediaType": "audio/wav", "data": data}]
        [event] = host.call("runTurn", handle=handle, text="", attachments=attachments)
        assert event["type"] == "error" and expected in event["message"]


@pytest.mark.parametrize(
    ("config", "expected_options"),
    [
        ({"nonInteractivePermissions": "deny"}, ["allow_once", "allow_once", "reject_once"]),
        ({"permissionMode": "approve-all"}, ["allow_once"] * 3),
        ({"permissionMode": "deny-all"}, ["reject_once"] * 3),
    ],
)
def test_permissions_follow_the_policy(start_host, config, expected_options):
    host = start_host(**config)
    handle = host.ensure(KEY)
    replies = [host.run_turn(handle, request_permission(x)) for x in ("read", "search", "edit")]
    assert [json.loads(reply)["outcome"]["optionId"] for reply in replies] == expected_options


def test_by_default_a_request_to_write_fails_the_turn_but_not_the_session(start_host):
    host = start_host()
    handle = host.ensure(KEY)
    for kind in "edit", "execute", None:
        event = host.call("runTurn", handle=handle, text=request_permission(kind))[-1]
        assert event["type"] == "error" and f"of kind {kind or 'other'};" in event["message"]
    assert "allow_once" in host.run_turn(handle, request_permission("read"))


def test_elicitations_go_to_the_turn_and_other_requests_are_refused(start_host):
    host = start_host()
    handle = host.ensure(KEY)
    step = ["call", "elicitation/create", {"mode": "form", "message": "Which?"}]
    expected = {"action": "accept", "content": {"message": "Which?"}}
    assert json.loads(host.run_turn(handle, build_steps(step))) == expected
    assert json.loads(host.run_turn(handle, build_steps(["call", "_other", {}])))["code"] == -32601


def test_modes_and_options_are_set_and_a_refusal_names_the_setting(start_host):
    host = start_host()
    handle = host.ensure(KEY)
    host.call("setMode", handle=handle, mode="plan")
    result = host.call("setConfigOption", handle=handle, key="fast", value="true")
    assert [option["currentValue"] for option in result["configOptions"]] == ["small", True]
    with pytest.raises(RpcError, match="refused other: No such mode") as raised:
        host.call("setMode", handle=handle, mode="other")
    assert raised.value.code == "ACP_BACKEND_UNSUPPORTED_CONTROL"
    assert host.run_turn(handle, "settings") == "plan small True"


def test_an_abort_ends_the_turn_even_if_the_agent_is_hung(start_host):
    host = start_host("ignore-cancel")
    handle = host.ensure(KEY)
    first_pid = host.run_turn(handle, "pid")
    turn_id = host.start_blocked_turn(handle)
    host.send("abortTurn")
    host.call("cancel", handle=handle)
    assert host.read_response(turn_id)[-1] == CANCELLED_EVENT
    assert host.run_turn(handle, "pid") not in ("", first_pid)


@pytest.mark.parametrize("option", ["isAborted", "readsOneEvent"])
def test_a_turn_that_the_gateway_abandons_does_not_block_the_next(start_host, option):
    host = start_host()
    handle = host.ensure(KEY)
    first_pid = host.run_turn(handle, "pid")
    host.call("runTurn", handle=handle, text="hold", **{option: True})
    assert host.run_turn(handle, "pid") == first_pid


def test_status_is_dead_after_the_adapter_exits(start_host, process_monitor):
    host = start_host()
    handle = host.ensure(KEY)
    process_monitor.open_process(int(host.run_turn(handle, "pid"))).kill()
    wait_until(lambda: host.get_status(handle) == "dead")


def test_a_failure_to_set_the_default_model_is_not_reported_as_dropped(start_host):
    with pytest.raises(RpcError, match="exited"):
        start_host("exit-on-option").ensure(KEY, model="large")


def test_a_close_keeps_only_the_agents_copy_and_the_gateway_resumes_it(start_host, read_traffic):
    host = start_host("delete")
    handle = host.ensure(KEY)
    host.call("setMode", handle=handle, mode="plan")
    host.run_turn(handle, "hello")
    host.call("close", handle=handle, reason="test", discardPersistentState=True)
    assert host.get_status(handle) == "dead" and read_traffic("session/delete") == []
    resumed = host.ensure(KEY, resumeSessionId=handle["backendSessionId"])
    assert resumed == handle and host.run_turn(handle, "settings") == "code small False"
    host.call("prepareFreshSession", sessionKey=KEY)
    assert host.ensure(KEY)["backendSessionId"] != handle["backendSessionId"]


@pytest.mark.parametrize("next_key", [KEY, "agent:mock:acp:2"])
def test_serve_is_restarted_and_a_session_resumes_without_stale_settings(
    start_host, leash, process_monitor, next_key
):
    host = start_host()
    handle = host.ensure(KEY)
    host.call("setMode", handle=handle, mode="plan")
    agent = process_monitor.open_process(int(host.run_turn(handle, "pid")))
    turn_id = host.start_blocked_turn(handle)
    process_monitor.open_process(leash.run_json("ps")[0]["ownerPid"]).kill()
    assert "serve was killed by SIGKILL" in host.read_response(turn_id)[-1]["message"]
    assert agent.wait_for_exit() and host.get_status(handle) == "dead"
    resumed = host.ensure(next_key, resumeSessionId=handle["backendSessionId"])
    assert resumed["backendSessionId"] == handle["backendSessionId"]
    assert host.run_turn(resumed, "settings") == "code small False"


def test_the_conversation_of_an_open_session_is_not_taken(start_host):
    host = start_host()
    handle = host.ensure(KEY)
    with pytest.raises(RpcError, match=f"belongs to {KEY}"):
        host.ensure("agent:mock:acp:2", resumeSessionId=handle["backendSessionId"])
    assert host.run_turn(handle, "hello") == "hello"


@pytest.mark.parametrize(
    ("error", "expected_code"),
    [
        ({"code": -32002, "message": "Resource not found"}, "ACP_SESSION_INIT_FAILED"),
        ({"code": -32603, "message": "Disk full"}, "ACP_BACKEND_UNAVAILABLE"),
    ],
)
def test_the_gateway_may_replace_only_a_lost_conversation(start_host, error, expected_code):
    host = start_host(env={"LOAD_ERROR": json.dumps(error)})
    with pytest.raises(RpcError) as raised:
        host.ensure(KEY, resumeSessionId="stored", persistedHandle={"sessionKey": KEY})
    assert raised.value.code == expected_code


@pytest.mark.parametrize("is_reset", [False, True])
def test_an_acpx_record_is_resumed_unless_it_was_reset(start_host, tmp_path, is_reset):
    record = {"schema": "acpx.session.v1", "acp_session_id": "old", "agent_command": "agent"}
    record["acpx"] = {"reset_on_next_ensure": is_reset}
    (directory := tmp_path / "state/sessions").mkdir(parents=True)
    (directory / f"{quote(KEY)}.json").write_text(json.dumps(record))
    assert (start_host().ensure(KEY)["backendSessionId"] == "old") is not is_reset


def test_a_bare_key_is_a_separate_session_for_each_owner(start_host):
    host = start_host()
    handles = [host.ensure("global", agentId=owner) for owner in ("home", "work")]
    assert len({host.run_turn(handle, "pid") for handle in handles}) == 2
    host.call("prepareFreshSession", sessionKey="global", agentId="home")
    assert [host.get_status(handle) for handle in handles] == ["dead", "open"]


def test_an_idle_session_is_suspended_and_status_does_not_wake_it(start_host, leash):
    host = start_host(idleTimeoutSeconds=0.1)
    handle = host.ensure(KEY)
    first_pid = host.run_turn(handle, "pid")
    wait_until(lambda: host.get_status(handle) == "asleep")
    assert leash.run_json("ps") == [] and host.run_turn(handle, "pid") not in ("", first_pid)


def test_limits_and_mcp_servers_reach_the_controller(start_host, leash, read_traffic):
    servers = {"files": {"command": "server", "env": {"NAME": "value"}}}
    host = start_host(maxSessions=1, maxMemory="1G", spare=["indexer"], mcpServers=servers)
    first_handle = host.ensure(KEY)
    host.ensure("agent:mock:acp:2")
    [lease] = leash.run_json("ps")
    assert host.get_status(first_handle) == "asleep"
    assert "indexer" in lease["spare"] and lease["limits"]["maxMemory"] == 2**30
    assert read_traffic("session/new")[0]["mcpServers"] == [
        {"name": "files", "command": "server", "args": []}
        | {"env": [{"name": "NAME", "value": "value"}]}
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"agents": {"mock": {"command": "no-such-agent"}}}, "no-such-agent"),
        ({"agents": {}}, 'agent "mock" has no command'),
        ({"executable": "no-such-leash"}, "cannot run no-such-leash serve"),
        ({"maxSessions": 10**6}, "serve exited with status 125: acp-leash: max_sessions"),
    ],
)
def test_doctor_names_the_cause_of_a_failure(start_host, config, expected):
    report = start_host(**config).call("doctor")
    assert not report["ok"] and expected in report["message"]


def test_stop_closes_every_session_and_serve_stays_down(start_host, process_monitor):
    host = start_host()
    handle = host.ensure(KEY)
    agent = process_monitor.open_process(int(host.run_turn(handle, "pid")))
    host.call("stop")
    with pytest.raises(RpcError, match="the plugin has stopped"):
        host.call("close", handle=handle, reason="replaced")
    assert agent.wait_for_exit(0) and psutil.Process(host.process.pid).children() == []


@pytest.mark.parametrize("module", [None, "export const other = 1;"])
def test_a_release_without_the_interface_gives_one_clear_error(tmp_path, module):
    directory = subprocess.check_output([LEASH, "plugin"], text=True).strip()
    (package := tmp_path / "node_modules/openclaw").mkdir(parents=True)
    exports = {"./plugin-sdk/acp-runtime-backend": "./sdk.mjs"} if module else {}
    (package / "package.json").write_text(json.dumps({"exports": exports}))
    (package / "sdk.mjs").write_text(module or "")
    script = """
        const { default: plugin } = await import(process.argv[1]);
        let service, hook;
        const registerService = (each) => (service = each), on = (_, each) => (hook = each);
        plugin.register({ runtime: { version: "2099.1.1" }, registerService, on });
        await service.start({}).catch(({ message }) => console.log(message));
        await hook({}, {});
        await service.stop();
    """
    command = ["node", "--input-type=module", "-e", script, f"{directory}/index.js"]
    [line] = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT).splitlines()
    assert line.startswith("OpenClaw 2099.1.1 lacks the ACP backend interface")


@pytest.mark.needs("tsc")
def test_the_plugin_type_checks_against_openclaws_declarations(tmp_path):
    # OpenClaw publishes these types only in a bundle, whose name and export names are generated.
    modules = INSTALL_DIRECTORY / "node_modules"
    [bundle] = [
        path
        for path in modules.glob("openclaw/dist/types.openclaw-*.d.ts")
        if "interface AcpRuntime {" in path.read_text()
    ]
    aliases = re.findall(r"\b(AcpRuntime\w*) as (\w+)", bundle.read_text())
    names = ", ".join(f"{alias} as {name}" for name, alias in aliases)
    (tmp_path / "backend.d.ts").write_text(f"""
        import type {{ {names} }} from {json.dumps(str(bundle).replace(".d.ts", ".js"))};
        export type {{ {", ".join(name for name, _ in aliases)} }};
        export function registerAcpRuntimeBackend(_: {{id: string, runtime: AcpRuntime}}): void;
        export function unregisterAcpRuntimeBackend(id: string): void;
        export function tryDispatchAcpReplyHook(event: unknown, context: unknown): Promise<void>;
    """)
    paths = {
        "openclaw/plugin-sdk/acp-runtime-backend": ["./backend.d.ts"],
        "openclaw/plugin-sdk/*": [f"{modules}/openclaw/dist/plugin-sdk/*.d.ts"],
    }
    options = {"strict": True, "checkJs": True, "noEmit": True, "skipLibCheck": True}
    options |= {"module": "nodenext", "target": "esnext", "lib": ["esnext"], "paths": paths}
    options |= {"typeRoots": [f"{modules}/@types"], "types": ["node"], "noUnusedLocals": True}
    include = [f"{REPOSITORY_ROOT}/controller/leash_controller/openclaw/*.js"]
    config = {"compilerOptions": options, "include": include}
    (tmp_path / "tsconfig.json").write_text(json.dumps(config))
    result = subprocess.run(["tsc", "-p", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
