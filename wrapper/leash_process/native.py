"""Private extension modules, for code that must be quick. Only the Windows back end has others.

Each replaces a public module that takes 1 to 10 ms to import, and up to 3 MB for every lease.
"""

__lazy_modules__ = [
    *("_ctypes", "_prctl", "_setproctitle", "_sha2", "_socket"),
    *("hashlib", "setproctitle"),
]

import _ctypes
import _sha2
import _signal as signal
import _socket as socket
import hashlib
import sys
from _thread import start_new_thread

__all__ = ["compute_sha256", "signal", "socket", "start_new_thread"]


def compute_sha256(data: bytes) -> str:
    """Return the digest in hexadecimal."""
    try:
        return str(_sha2.sha256(data).hexdigest())
    except ImportError:  # FIPS builds have only OpenSSL's
        return hashlib.sha256(data).hexdigest()


if sys.platform == "linux":
    import posix

    import _prctl  # from python-prctl, which is optional
    import _setproctitle  # from setproctitle; both are copied into the runtime
    import setproctitle

    __all__ += ["call_libc", "call_prctl", "set_process_title"]

    _c_types: dict[str, type] = {}  # created at the first call, since `_ctypes` is lazy

    def call_libc(function_name: str, *arguments: int) -> int:
        """Call a C function that sets errno. Raises OSError, or ImportError without ctypes."""
        if not _c_types:
            flags = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO
            _c_types.update(
                long=type("Long", (_ctypes._SimpleCData,), {"_type_": "l"}),
                function=type("Function", (_ctypes.CFuncPtr,), {"_flags_": flags}),
            )
        function = _c_types["function"](_ctypes.dlsym(_ctypes.dlopen(None), function_name))  # type: ignore[arg-type]
        result: int = function(*map(_c_types["long"], arguments))
        if result == -1:
            raise OSError(_ctypes.get_errno(), posix.strerror(_ctypes.get_errno()))
        return result

    def call_prctl(option: int, value: int) -> None:
        """Raises as `call_libc` does."""
        try:
            _prctl.prctl(option, value)
        except ImportError:
            call_libc("prctl", option, value, 0, 0, 0)

    def set_process_title(title: str, has_runtime: bool) -> None:
        """Replace the process name and the command line, each truncated to its original space.

        `has_runtime` is whether the runtime is loaded. Only that has the bare extension module.
        """
        posix.putenv("SPT_NOENV", "1")  # preserve the environment, which `verify` reads
        try:
            (_setproctitle if has_runtime else setproctitle).setproctitle(title)
        except ImportError:  # the state directory is mounted noexec
            return
