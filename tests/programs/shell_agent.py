"""An adapter that runs shell commands with stdin from /dev/null and output to a file.

Each line of stdin is a JSON string with a command; the response is [status, output]. At EOF it runs
its arguments as session-end hooks, and exits.
"""

import json
import subprocess
import sys
import tempfile


def run_command(command):
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        status = subprocess.call(command, shell=True, **streams)
        output.seek(0)
        return status, output.read()


for line in sys.stdin:
    print(json.dumps(run_command(json.loads(line))), flush=True)
for hook in sys.argv[1:]:
    run_command(hook)
