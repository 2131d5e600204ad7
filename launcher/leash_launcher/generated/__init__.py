"""Generated wrappers: short scripts that run a private, precompiled copy of the package.

That copy is the runtime. It is a directory under the wrapper root, with a bundle of bytecode,
the libraries that need files of their own, and a generated wrapper.
"""

from leash_process.request import hash_command
from leash_process.system import OTHER_SYSTEM_PACKAGES, syscalls

from ..files import path_exists

WRAPPER_NAME = "acp-leash-wrapper"
LOADER_BYTES = 16384
"""The size of the loader's slot at the start of a bundle."""

type Origin = tuple[str, list[str], str]
"""The installation that a runtime was copied from: its Python, package paths and fingerprint."""


def list_source_files(package_paths: list[str]) -> list[str]:
    """Return the paths of the modules that can run on this system."""
    directories, paths = list(package_paths), []
    for directory in directories:
        for entry in syscalls.scandir(directory):
            if entry.name.endswith(".py"):
                paths.append(entry.path)
            elif entry.name not in ("__pycache__", *OTHER_SYSTEM_PACKAGES) and entry.is_dir():
                directories.append(entry.path)
    return sorted(paths)


def compute_fingerprint(package_paths: list[str]) -> str:
    """It changes with any source file. An installer may preserve mtime, and Windows ctime."""
    statuses = ((path, syscalls.stat(path)) for path in list_source_files(package_paths))
    return hash_command([f"{p} {s.st_size} {s.st_ctime_ns + s.st_mtime_ns}" for p, s in statuses])


def is_runtime_complete(runtime_path: str) -> bool:
    return path_exists(f"{runtime_path}/bundle") and path_exists(f"{runtime_path}/{WRAPPER_NAME}")
