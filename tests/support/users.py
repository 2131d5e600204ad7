"""Running acp-leash as an unprivileged user, in a `private` test."""

import os
import random
import subprocess
import sys
from pathlib import Path

from . import REPOSITORY_ROOT
from .skipping import skip_unavailable

# RLIMIT_NPROC counts a user's processes in all namespaces, so parallel tests need distinct UIDs.
UNPRIVILEGED_UID = random.randrange(20_000, 60_000)


def set_up_unprivileged_user(tmp_path):
    """Return the Popen options of another user. It mounts, so the test must be `private`."""
    # The interpreter may be a chain of symbolic links through other directories.
    link_directories = (link.parent for link in follow_symlinks(Path(sys.executable)))
    for path in (*link_directories, sys.base_prefix, sys.prefix, REPOSITORY_ROOT, tmp_path):
        make_path_searchable(Path(os.path.abspath(path)))
        make_path_searchable(Path(path).resolve())
    (home := tmp_path / "home").mkdir()
    os.chown(home, UNPRIVILEGED_UID, UNPRIVILEGED_UID)
    options = {
        "user": UNPRIVILEGED_UID,
        "group": UNPRIVILEGED_UID,
        "extra_groups": [],
        "env": {"PATH": "/usr/bin:/bin", "HOME": str(home)},
        "cwd": "/",
    }
    probe = ["env", sys.executable, "-c", "import psutil"]
    if (result := subprocess.run(probe, capture_output=True, text=True, **options)).returncode:
        error = result.stderr.strip()
        skip_unavailable(f"UID {UNPRIVILEGED_UID} cannot run {sys.executable}: {error}")
    return options


def follow_symlinks(path):
    """Yield `path`, and then each successive target while it is a symbolic link."""
    yield path
    if path.is_symlink():
        yield from follow_symlinks(path.parent / path.readlink())


def make_path_searchable(path):
    """Mount a tmpfs with the same subdirectories over each component that lacks `o+x`."""
    for directory in (*reversed(path.parents), path):
        if directory.stat().st_mode & 0o001:
            continue
        original_fd = os.open(directory, os.O_RDONLY)
        mount_tmpfs(directory, "mode=755")
        for entry in os.scandir(original_fd):
            target = directory / entry.name
            if entry.is_symlink():
                target.symlink_to(os.readlink(entry.name, dir_fd=original_fd))
            elif entry.is_dir():
                target.mkdir()
                source = f"/proc/self/fd/{original_fd}/{entry.name}"
                command = ["mount", "-c", "--rbind", source, target]
                subprocess.run(command, check=True, pass_fds=[original_fd])
        os.close(original_fd)


def mount_tmpfs(directory, mount_options):
    directory.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", mount_options, "none", directory], check=True)
