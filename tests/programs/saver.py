"""Usage: saver.py MODE OUTPUT_PATH

Creates OUTPUT_PATH once its handlers are installed. Saving takes 3 s, and ends by appending
"saved". MODE is one of:

    writes    on SIGTERM, saves while writing continuously
    computes  on SIGTERM, saves while using the CPU continuously
    idles     on SIGTERM, saves while sleeping
    hook      saves while sleeping from the start; SIGTERM terminates it
"""

import os
import signal
import sys
import time

MODE, OUTPUT_PATH = sys.argv[1:]


def save_and_exit(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL if MODE == "hook" else lambda *_: None)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        if MODE == "writes":
            write_chunk()
        elif MODE != "computes":
            time.sleep(3)
    os.write(output_fd, b"saved")
    os._exit(0)


def write_chunk():
    os.write(output_fd, b"." * 65536)
    time.sleep(0.02)


signal.signal(signal.SIGTERM, signal.SIG_DFL if MODE == "hook" else save_and_exit)
output_fd = os.open(OUTPUT_PATH, os.O_WRONLY | os.O_CREAT)
if MODE == "hook":
    save_and_exit()
while True:
    signal.pause()
