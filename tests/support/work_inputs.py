"""Inputs for the jobs of the work scenarios. Each keeps its job running for some seconds."""

import os
import threading
import time
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

_MAKEFILE = """\
CFLAGS = -O2
app: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^
"""


def write_wheel(directory, module_count=500):
    """Write a wheel of the package `sample`, and return its path."""
    source = "".join(f"def scale_{n}(x):\n    return [y * {n} for y in x]\n" for n in range(60))
    files = {f"sample/module_{index}.py": source for index in range(module_count)} | {
        "sample-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: sample\nVersion: 1\n",
        "sample-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "sample-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := directory / "sample-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


def write_c_project(directory, file_count=16):
    """Write C sources, and a Makefile that links them into `app`."""
    (directory / "Makefile").write_text(_MAKEFILE)
    (directory / "main.c").write_text("int main(void) { return 0; }\n")
    body = "(int *x, int n) { int sum = 0; while (n--) sum += x[n] % (n + 7); return sum; }\n"
    for index in range(file_count):
        source = "".join(f"int sum_{index}_{n}{body.replace('7', str(n))}" for n in range(60))
        (directory / f"unit_{index}.c").write_text(source)


def write_data_files(directory, file_count=40):
    """Write `file_count` text files of 1 MB into the new `directory`."""
    directory.mkdir()
    text = os.urandom(500_000).hex()
    for index in range(file_count):
        (directory / f"{index}.txt").write_text(text)


def serve_download(machine, port, content, bytes_per_second):
    """Answer one HTTP request on the loopback `port` with `content`."""

    class DownloadHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            chunk_size = bytes_per_second // 10
            with suppress(ConnectionError):  # a wrapper has terminated the client
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                for offset in range(0, len(content), chunk_size):
                    self.wfile.write(content[offset : offset + chunk_size])
                    time.sleep(0.1)

    server = machine.enter_context(HTTPServer(("127.0.0.1", port), DownloadHandler))
    threading.Thread(target=server.handle_request, daemon=True).start()
