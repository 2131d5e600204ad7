"""`serve` skips the imports that it does not need, and `Controller` leaves its host's alone."""

import json
import os
import subprocess
import sys

import pytest

SERVE_PROGRAM = """
import gc, json, sys
from leash_controller.main import main
try:
    main(["serve", "--state-dir", sys.argv[1]])
finally:
    modules = [name for name, module in sys.modules.items() if module is not None]
    state = {"modules": modules, "gc_enabled": gc.isenabled(), "frozen": gc.get_freeze_count()}
    json.dump(state, open(sys.argv[2], "w"))
"""


@pytest.fixture
def run_serve(leash, tmp_path):
    """Run `prelude`, then `serve` for one request. Return the interpreter's state at exit."""

    def run(prelude="", env=None):
        state_path = tmp_path / "interpreter.json"
        command = [sys.executable, "-c", prelude + SERVE_PROGRAM, leash.state_directory, state_path]
        request = b'{"jsonrpc": "2.0", "id": 1, "method": "reapStartupOrphans"}\n'
        assert json.loads(subprocess.check_output(command, input=request, env=env))["result"] == []
        return json.loads(state_path.read_text())

    return run


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are eager before Python 3.15")
def test_serve_loads_neither_openssl_nor_compression_nor_the_sdk_metadata(run_serve):
    modules = set(run_serve()["modules"])
    assert "acp.connection" in modules
    assert not modules & {"_ssl", "_hashlib", "_bz2", "_lzma", "_zstd", "zlib", "email.message"}


def test_serve_collects_garbage_once_its_modules_are_frozen(run_serve):
    state = run_serve()
    assert state["gc_enabled"] and state["frozen"] > 0


@pytest.mark.parametrize("package", ["logfire", "opentelemetry"])
def test_serve_starts_beside_a_telemetry_package_that_needs_ssl(run_serve, tmp_path, package):
    (tmp_path / f"{package}.py").write_text("from http.client import HTTPSConnection")
    modules = run_serve(env=os.environ | {"PYTHONPATH": str(tmp_path)})["modules"]
    assert "http.client" not in modules


def test_serve_keeps_openssl_if_python_has_no_builtin_sha256(run_serve):
    assert "_hashlib" in run_serve("import sys; sys.modules['_sha2'] = None")["modules"]


def test_controller_leaves_the_imports_and_garbage_collector_of_its_host_unchanged(leash):
    program = """
import asyncio, gc, sys
from leash_controller import Controller
async def open_controller():
    async with Controller(sys.argv[1]):
        pass
frozen_count = gc.get_freeze_count()
asyncio.run(open_controller())
assert gc.isenabled() and gc.get_freeze_count() == frozen_count
assert "acp.schema" not in sys.modules
import ssl, zlib, _hashlib
import acp.schema
assert acp.PromptRequest is acp.schema.PromptRequest and acp.connection.Connection
assert acp.__version__ != "0.0.0"
"""
    subprocess.run([sys.executable, "-c", program, leash.state_directory], check=True)
