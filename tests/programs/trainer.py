"""Usage: trainer.py OUTPUT_PATH

Trains for 15 s, and then writes OUTPUT_PATH. Like a run on a GPU, it mostly waits. Its progress
lines stay in Python's stdout buffer until it exits.
"""

import sys
import time
from pathlib import Path

print("training", flush=True)
deadline = time.monotonic() + 15
while time.monotonic() < deadline:
    print("loss", 1 / sum(index * index for index in range(200_000)))
    time.sleep(0.25)
Path(sys.argv[1]).write_text("saved")
