"""The user's `config.toml`, which gives a default for each of POLICY_OPTIONS, and for `proxy`."""

__lazy_modules__ = ["tomllib"]

import tomllib

from . import LeashError, system
from .model.policy import POLICY_OPTIONS, Policy, parse_timeout
from .native import compute_sha256

_OPTIONS_BY_KEY = {option.removeprefix("--").replace("-", "_"): option for option in POLICY_OPTIONS}
_IDLE_KEY, _DEFAULT_IDLE_SECONDS, _MAX_IDLE_SECONDS = "idle_timeout", 600, 365 * 86400


def get_config_path() -> str:
    return f"{system.get_config_home()}/acp-leash/config.toml"


def apply_config(policy: Policy, state_path: str) -> Policy:
    """Return the file's policy, with the options of `policy` after its own. Raises LeashError.

    Importing tomllib would cost every launch time, and every idle wrapper memory. So after each
    edit a child process parses the file, and caches the result in the state directory.
    """
    if not (content := _read_file(get_config_path())):
        return policy
    cache_path = f"{state_path}/config-cache"
    if (defaults := _read_cache(cache_path, content)) is None:
        system.evaluate_in_child(lambda: _write_cache(cache_path, content))
        # Without a cache, the file is invalid or the state directory is not writable.
        defaults = _read_cache(cache_path, content) or _parse_config(content)[0]
    return Policy.parse(f"{defaults}/{policy}")


def read_config() -> Policy:
    """Return the file's policy, without using the cache. Raises LeashError."""
    return _parse_config(_read_file(get_config_path()))[0]


def resolve_idle_timeout(option_value: str | None) -> float:
    """Return the seconds of `--idle-timeout`, or else of the file. Raises LeashError."""
    seconds = parse_timeout("--idle-timeout", option_value, _MAX_IDLE_SECONDS)
    return _parse_config(_read_file(get_config_path()))[1] if seconds is None else seconds


def _read_file(path: str) -> bytes:
    """Return b"" if there is no such file, or if its directory is inaccessible."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not system.syscalls.access(path, 0):
            return b""
        raise LeashError(f"cannot read {path}: {error.strerror}") from None


def _parse_config(content: bytes) -> tuple[Policy, float]:
    """Return the policy and the idle timeout."""
    path = get_config_path()
    try:
        values = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise LeashError(f"{path}, line {line_number}: not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise LeashError(f"{path}, line {error.lineno}: invalid TOML: {error.msg}") from None
    idle_value = values.pop(_IDLE_KEY, _DEFAULT_IDLE_SECONDS)
    idle_seconds = parse_timeout(f"{path}: {_IDLE_KEY}", idle_value, _MAX_IDLE_SECONDS)
    for key, value in values.items():
        if key not in _OPTIONS_BY_KEY:
            keys = ", ".join((*_OPTIONS_BY_KEY, _IDLE_KEY))
            raise LeashError(f"{path}: unknown key {key!r}; the keys are {keys}")
        try:
            Policy(**{key: value})
        except LeashError as error:
            raise LeashError(f"{path}: {str(error).replace(_OPTIONS_BY_KEY[key], key)}") from None
    return Policy(**values), idle_seconds or 0


def _read_cache(cache_path: str, content: bytes) -> Policy | None:
    """Return None unless the cache is of `content`. Its checksum also detects a partial write."""
    checksum, _, options = _read_file(cache_path).partition(b" ")
    is_valid = checksum == compute_sha256(content + options).encode()
    return Policy.parse(options.decode()) if is_valid else None


def _write_cache(cache_path: str, content: bytes) -> bool:
    options = str(_parse_config(content)[0]).encode()
    with open(cache_path, "wb") as file:
        return bool(file.write(b"%s %s" % (compute_sha256(content + options).encode(), options)))
