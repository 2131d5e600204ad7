"""Spawns its arguments with pipes, prints the PID, and exits at EOF on stdin."""

import os
import subprocess
import sys

child = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
os.write(1, b"%d\n" % child.pid)
os.read(0, 1)
