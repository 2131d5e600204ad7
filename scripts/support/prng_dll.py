"""Usage: prng_dll.py PATH

Writes the bcryptprimitives.dll that Wine 8 lacks, and that pydantic's Rust code imports. It has no
code: its only export, ProcessPrng, is forwarded to RtlGenRandom.
"""

import struct
import sys
from pathlib import Path

# The only section starts one page into the image, and one block into the file.
PAGE_BYTES, BLOCK_BYTES = 0x1000, 512
DLL_NAME, EXPORT_NAME = b"bcryptprimitives.dll\0", b"ProcessPrng\0"
FORWARDER = b"advapi32.SystemFunction036\0"


def build_export_section():
    """Return the export directory, its three tables of one entry each, and their strings."""
    addresses, names, ordinals, strings = (PAGE_BYTES + offset for offset in (40, 44, 48, 50))
    directory = struct.pack("<12x7I", strings, 1, 1, 1, addresses, names, ordinals)
    tables = struct.pack("<IIH", strings + len(DLL_NAME + EXPORT_NAME), strings + len(DLL_NAME), 0)
    return directory + tables + DLL_NAME + EXPORT_NAME + FORWARDER


def build_headers(section_bytes):
    dos = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64)
    coff = b"PE\0\0" + struct.pack("<HH12xHH", 0x8664, 1, 240, 0x2022)  # a DLL for x86-64
    layout = struct.pack("<H6xI12xQII", 0x20B, BLOCK_BYTES, 0x7A5E0000000, PAGE_BYTES, BLOCK_BYTES)
    image = struct.pack("<H6xH6xII4xHH", 6, 6, 2 * PAGE_BYTES, BLOCK_BYTES, 3, 0x160)
    stack_and_heap = struct.pack("<4Q4xI", 1 << 20, PAGE_BYTES, 1 << 20, PAGE_BYTES, 16)
    directories = struct.pack("<II", PAGE_BYTES, section_bytes).ljust(128, b"\0")
    extents = section_bytes, PAGE_BYTES, BLOCK_BYTES, BLOCK_BYTES
    section = struct.pack("<8s4I12xI", b".edata", *extents, 0x40000040)
    return dos + coff + layout + image + stack_and_heap + directories + section


if __name__ == "__main__":
    exports = build_export_section()
    parts = build_headers(len(exports)), exports
    Path(sys.argv[1]).write_bytes(b"".join(part.ljust(BLOCK_BYTES, b"\0") for part in parts))
