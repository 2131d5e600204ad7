"""`spare --detach` searches PATH, which Windows itself spells `Path`."""

import os
import subprocess
from pathlib import Path

from support import LEASH, PYTHON, TIMEOUT_SECONDS
from support.windows_processes import wait_until


def test_command_is_found_whatever_the_case_of_path(leash):
    env = {name: value for name, value in leash.env.items() if name.upper() != "PATH"}
    env["Path"] = os.pathsep.join([os.path.dirname(PYTHON), os.environ["PATH"]])
    command = [LEASH, "spare", "--detach", "--", "python", "-ISc", "print('started')"]
    result = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stderr
    log_path = Path(result.stdout.partition("its output is in ")[2].strip())
    wait_until(lambda: log_path.read_text().strip() == "started")
