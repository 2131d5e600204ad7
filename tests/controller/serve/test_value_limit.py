"""A line with too many JSON values is refused before it is parsed. A string is one value."""

import json

import pytest

from leash_controller.acp.transport import MAX_VALUE_COUNT
from support import PYTHON, build_agent_command
from support.gateway import Gateway, RpcError
from support.sessions import SESSION_KEY

# Before the mock agent starts, it writes the file `argv[1]` to stdout.
PRELUDE_SCRIPT = """
import runpy, sys
sys.stdout.buffer.write(open(sys.argv[1], "rb").read() + b"\\n")
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0])
"""
LIMIT_MESSAGE = "a received line exceeds the limit of 2,000,000 JSON values"
needs_prlimit = pytest.mark.linux_only("needs prlimit")
needs_posix = pytest.mark.posix_only("needs resource limits")


@pytest.fixture
def gateway(leash):
    with Gateway(leash.state_directory) as gateway:
        yield gateway


def limit_address_space(gateway):
    resource = pytest.importorskip("resource")
    resource.prlimit(gateway.process.pid, resource.RLIMIT_AS, (2**30, 2**30))


def build_request_line(element, count):
    """It has 10 values besides the `count` copies of `element`."""
    return b'{"jsonrpc":"2.0","id":0,"method":"_x","params":[%b0]}' % ((element + b",") * count)


def build_prelude_command(tmp_path, line):
    (path := tmp_path / "prelude").write_bytes(line)
    return [PYTHON, "-c", PRELUDE_SCRIPT, str(path), build_agent_command()[-1]]


def assert_line_is_refused(gateway, line):
    gateway.write(line)
    expected_error = {"code": -32600, "message": LIMIT_MESSAGE}
    assert gateway.read()["error"] == expected_error | {"data": {"kind": "message_too_large"}}
    assert gateway.call("reapStartupOrphans") == []


@needs_prlimit
@needs_posix
@pytest.mark.parametrize("element", [b"[]", b'{"":{}}', b"1.5", rb'"\\",["\""]'])
def test_60_mb_of_values_from_the_gateway_are_refused_within_1_gib(gateway, element):
    limit_address_space(gateway)
    assert_line_is_refused(gateway, build_request_line(element, 60_000_000 // (len(element) + 1)))


@needs_prlimit
@needs_posix
@pytest.mark.parametrize("prefix", [b"", b'an unpaired " in other output '])
def test_60_mb_of_values_from_an_agent_are_refused_within_1_gib(gateway, tmp_path, prefix):
    limit_address_space(gateway)
    command = build_prelude_command(tmp_path, prefix + build_request_line(b"[]", 20_000_000))
    with pytest.raises(RpcError, match=LIMIT_MESSAGE) as caught:
        gateway.ensure_session(SESSION_KEY, command)
    assert caught.value.kind == "message_too_large"
    gateway.ensure_session(SESSION_KEY, build_agent_command())
    assert gateway.run_turn(SESSION_KEY, "hi") == "hi"


@needs_prlimit
@needs_posix
@pytest.mark.parametrize(
    ("element", "value_count"),
    [(b"[" * 50 + b"]" * 50, 50), (b'{"":{"":{}}}', 5)],
    ids=["arrays", "objects"],
)
def test_most_expensive_values_below_the_limit_fit_in_1_gib(gateway, element, value_count):
    limit_address_space(gateway)
    gateway.write(build_request_line(element, (MAX_VALUE_COUNT - 10) // value_count))
    with pytest.raises(RpcError, match="unknown method"):
        gateway.read_response(0)


def test_limit_is_exact(gateway):
    gateway.write(build_request_line(b"0", MAX_VALUE_COUNT - 10))
    with pytest.raises(RpcError, match="unknown method"):
        gateway.read_response(0)
    assert_line_is_refused(gateway, build_request_line(b"0", MAX_VALUE_COUNT - 9))


@pytest.mark.posix_only("on Windows, the test's Gateway reads too slowly for such results")
def test_json_text_in_a_string_passes_in_both_directions(gateway):
    text = json.dumps([[], {'"': "\\"}] * (MAX_VALUE_COUNT // 3), separators=(",", ":"))
    gateway.ensure_session(SESSION_KEY, build_agent_command())
    is_echoed = gateway.run_turn(SESSION_KEY, text) == text  # pytest would compute a huge diff
    assert is_echoed
