"""Consumes a bounded amount of one resource, prints the amount, and holds it until EOF on stdin.

memory MB | forks N [INTERVAL] | threads N | shared MB N | mapped FILE | cpu SECONDS
"""

import mmap
import os
import sys
import threading
import time


def allocate_memory(megabytes):
    allocations.append(b"x" * int(megabytes) * 10**6)
    return megabytes


def fork_children(max_count, interval_seconds=0):
    for count in range(int(max_count)):
        try:
            if os.fork() == 0:
                block_until_eof()
        except BlockingIOError:
            return count
        time.sleep(float(interval_seconds))
    return max_count


def start_threads(max_count):
    for _ in range(int(max_count)):
        threading.Thread(target=block_until_eof, daemon=True).start()
    return max_count


def share_memory(megabytes, child_count):
    allocate_memory(megabytes)
    return fork_children(child_count)


def map_file(path):
    with open(path, "rb") as file:
        allocations.append(pages := mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    return len(pages[:: mmap.PAGESIZE])


def consume_cpu(seconds):
    """Spin for `seconds`, and return the fraction of one core that was obtained."""
    start, cpu_start = time.monotonic(), time.process_time()
    while time.monotonic() - start < float(seconds):
        pass
    return (time.process_time() - cpu_start) / (time.monotonic() - start)


def block_until_eof():
    while os.read(0, 1):
        pass
    os._exit(0)


allocations = []
COMMANDS = {
    "memory": allocate_memory,
    "forks": fork_children,
    "threads": start_threads,
    "shared": share_memory,
    "mapped": map_file,
    "cpu": consume_cpu,
}
print(COMMANDS[sys.argv[1]](*sys.argv[2:]), flush=True)
block_until_eof()
