"""Finding and loading this installation's runtime. It only reads, unless the runtime is stale."""

__lazy_modules__ = ["leash_launcher.generated.bundle", "leash_launcher.generated.install"]

import marshal
import sys

from leash_process import system
from leash_process.request import LaunchRequest, hash_command

from ..files import read_if_exists
from ..state_directory import State, StateDirectory
from . import LOADER_BYTES, WRAPPER_NAME, compute_fingerprint, is_runtime_complete
from .bundle import find_modules
from .install import install_runtime, write_wrap_executable


def get_package_paths() -> list[str]:
    """The wrapper's two packages are siblings, in a checkout and in an installation."""
    library_path = sys.modules["leash_process"].__path__[0]
    wrapper_path = library_path.removesuffix("leash_process") + "leash_wrapper"
    return [library_path, wrapper_path, sys.modules["leash_launcher"].__path__[0]]


def refresh_runtime(directory: StateDirectory) -> str:
    """Make the generated scripts run this installation's runtime, and return the runtime's path.

    Its name is a hash of its inputs, so an upgrade never modifies a running session's runtime.
    """
    package_paths = get_package_paths()
    origin = sys.executable, package_paths, compute_fingerprint(package_paths)
    name = f"runtime-{hash_command([sys.version, directory.path, str(origin)])[:12]}"
    runtime_path = f"{directory.wrapper_root}/{name}"
    is_current = name.encode() in read_if_exists(f"{directory.wrapper_root}/{WRAPPER_NAME}")
    if not (is_current and is_runtime_complete(runtime_path)):
        install_runtime(directory, runtime_path, origin)
    return runtime_path


def pin_wrapper(state: State) -> str:
    """Return the wrapper to launch, which an upgrade or an uninstall does not change."""
    if not is_runtime_complete(state.pinned_wrapper_path.removesuffix(f"/{WRAPPER_NAME}")):
        state.pinned_wrapper_path = f"{refresh_runtime(state)}/{WRAPPER_NAME}"
    return state.pinned_wrapper_path


def wrap_command(directory: StateDirectory, name: str, request: LaunchRequest) -> str:
    """`acp-leash wrap`: generate the executable `name`, and return its path."""
    return write_wrap_executable(directory, refresh_runtime(directory), name, request)


def load_runtime(runtime_path: str) -> None:
    """Import the remaining modules from the runtime, as a generated script does."""
    with open(f"{runtime_path}/bundle", "rb", buffering=0) as file:
        exec(marshal.loads(file.read(LOADER_BYTES)), {"file": file})


def preload_modules() -> None:
    """Import all that is otherwise lazy, so that a resident process survives an uninstall."""
    for name in find_modules(get_package_paths()):
        if not name.endswith(".__main__") and ".system." not in name:
            __import__(name)
    for name in system.__all__:  # this system's modules, and those that they import lazily
        if isinstance(module := getattr(system, name), type(sys)):
            for attribute in list(vars(module)):
                getattr(module, attribute)
