"""Usage: graceful_worker.py checkpoint OUTPUT_PATH | flush PORT

Prints a line once its SIGTERM handler is installed. On SIGTERM:

    checkpoint  waits 4 s for its current step, and then writes OUTPUT_PATH
    flush       sends records to the loopback PORT for 3 s; the last is "saved"
"""

import signal
import socket
import sys
import time
from pathlib import Path

MODE, DESTINATION = sys.argv[1:]


def write_checkpoint(*_):
    time.sleep(4)
    Path(DESTINATION).write_text("saved")
    sys.exit()


def flush_records(*_):
    with socket.create_connection(("127.0.0.1", int(DESTINATION))) as collector:
        for _ in range(30):
            collector.sendall(b"record\n" * 100)
            time.sleep(0.1)
        collector.sendall(b"saved")
    sys.exit()


signal.signal(signal.SIGTERM, {"checkpoint": write_checkpoint, "flush": flush_records}[MODE])
print("ready", flush=True)
signal.pause()
