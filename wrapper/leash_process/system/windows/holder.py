"""The program that `streams.build_holder_command` runs."""

import os
import subprocess
import sys
import threading

from ... import EXIT_NOT_EXECUTABLE, LeashError
from .command_line import resolve_command


def run_holder() -> None:
    """Run `shell LINE` or `program ARG...`, write its status to stdin, and wait to be killed."""
    mode, *command = sys.argv[1:]
    try:
        path, command_line = (None, command[0]) if mode == "shell" else resolve_command(command)
        status = subprocess.call(
            command_line, executable=path, shell=mode == "shell", stdin=subprocess.DEVNULL
        )
    except (LeashError, OSError) as error:
        print(error, file=sys.stderr, flush=True)
        status = error.status if isinstance(error, LeashError) else EXIT_NOT_EXECUTABLE
    os.write(0, b"%d\n" % status)
    threading.Event().wait()
