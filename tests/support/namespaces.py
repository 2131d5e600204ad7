"""The command prefixes that run a program in private PID, mount and network namespaces."""

import functools
import subprocess

UNSHARE_COMMAND = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
INIT_COMMAND = ["sh", "-c", '"$@" & wait $!', "sh"]  # As PID 1, `wait` also reaps orphans.


@functools.cache
def can_create_namespaces():
    return subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode == 0
