"""Calls a function in private PID, mount and network namespaces. None of its processes survives."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from support import NAMESPACE_VARIABLE
from support.machine import Machine
from support.namespaces import INIT_COMMAND, UNSHARE_COMMAND


def call_in_namespaces(scratch_directory, function, *arguments):
    """Return `function(machine, *arguments)`. The function, arguments and result are pickled."""
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        env = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
        env |= {"ACP_LEASH_STATE_DIR": f"{directory}/state", NAMESPACE_VARIABLE: "1"}
        call_path = Path(directory, "call")
        call_path.write_bytes(pickle.dumps((function, arguments)))
        python = ["env", "--default-signal", sys.executable, "-m", __name__, call_path]
        output = subprocess.check_output([*UNSHARE_COMMAND, *INIT_COMMAND, *python], env=env)
        return pickle.loads(output)


def _run_call(call_path):
    function, arguments = pickle.loads(call_path.read_bytes())
    with Machine(call_path.parent) as machine:
        pickle.dump(function(machine, *arguments), sys.stdout.buffer)


if __name__ == "__main__":
    _run_call(Path(sys.argv[1]))
