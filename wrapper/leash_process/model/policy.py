"""The user's settings for a tree's teardown and limits. The wrapper and the reaper obey them."""

__lazy_modules__ = ["collections.abc", "leash_process.model.limits", "typing"]

from collections.abc import Sequence
from typing import Any

from .. import LeashError
from .limits import Limits, parse_limits

DEFAULT_GRACE_SECONDS = 1.0
DEFAULT_LINGER_SECONDS = 10.0
MAX_TIMEOUT_SECONDS = 3600.0
POLICY_OPTIONS = {
    "--grace": ("S", "hard timeout from SIGTERM to SIGKILL (default: 1 s; more for a handler)"),
    "--linger": ("S", "time for a SIGTERM handler, a hook, an idle job or server (default: 10 s)"),
    "--spare": ("NAME", "leave this program running too; repeatable; `none` disables sparing"),
    "--max-memory": ("SIZE", "such as 2G; above it, the tree's largest process is killed"),
    "--max-processes": ("N", "for the whole tree; threads count too"),
    "--max-cpus": ("N", "cores, such as 0.5; refused where it cannot be enforced"),
}
"""Each option's metavar and help text."""


class Policy:
    """Built before the adapter's `exec`, so not a dataclass. Raises LeashError for a bad value.

    Each parameter is the option of the same name, as a number or as command-line text.
    """

    def __init__(
        self,
        grace: float | str | None = None,
        spare: Sequence[str] = (),
        max_memory: int | str | None = None,
        max_processes: int | str | None = None,
        max_cpus: float | str | None = None,
        linger: float | str | None = None,
    ) -> None:
        self.explicit_grace_seconds = grace = parse_timeout("--grace", grace)
        self.grace_seconds = DEFAULT_GRACE_SECONDS if grace is None else grace
        self._explicit_linger_seconds = linger = parse_timeout("--linger", linger)
        self.linger_seconds = DEFAULT_LINGER_SECONDS if linger is None else linger
        if not isinstance(spare, (list, tuple, set)):
            example = spare if isinstance(spare, str) else "indexer"
            raise LeashError(f"spare takes a list of names, such as [{example!r}]")
        self.spared_programs: tuple[str, ...] = ()
        self.spares_automatically = True
        """Whether the built-in sparing rules apply."""
        for name in spare:
            if not (name and isinstance(name, str)) or "/" in name or "\0" in name:
                raise LeashError(f"--spare takes a program's name, with no path, not {name!r}")
            self.spares_automatically &= name != "none"
            self.spared_programs = () if name == "none" else (*self.spared_programs, name)
        limits = max_memory, max_processes, max_cpus
        self.limits: Limits | None = None if limits == (None,) * 3 else parse_limits(*limits)

    def get_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that give an equal policy."""
        names, limits = self.spared_programs, vars(self.limits) if self.limits else {}
        return {
            "grace": self.explicit_grace_seconds,
            "linger": self._explicit_linger_seconds,
            "spare": names if self.spares_automatically else ("none", *names),
            **{f"max_{name}": value or None for name, value in limits.items()},
        }

    def format_options(self) -> list[str]:
        """Return the options that `parse_policy` turns into an equal policy."""
        return [
            f"--{name.replace('_', '-')}={value}"
            for name, values in self.get_arguments().items()
            for value in (values if isinstance(values, tuple) else [values])
            if value is not None
        ]

    @classmethod
    def parse(cls, text: str) -> Policy:
        """The inverse of `str`, for lease files. Raises ValueError."""
        try:
            return parse_policy([option.partition("=")[::2] for option in text.split("/")])
        except LeashError:
            raise ValueError(text) from None

    def __str__(self) -> str:
        return "/".join(self.format_options())

    def __repr__(self) -> str:
        return f"Policy.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and vars(self) == vars(other)


def parse_policy(options: list[tuple[str, str]]) -> Policy:
    """Build a policy from (option, value) pairs, ignoring those not in POLICY_OPTIONS."""
    last_values = dict(options)
    return Policy(
        grace=last_values.get("--grace"),
        spare=[value for option, value in options if option == "--spare"],
        max_memory=last_values.get("--max-memory"),
        max_processes=last_values.get("--max-processes"),
        max_cpus=last_values.get("--max-cpus"),
        linger=last_values.get("--linger"),
    )


def parse_timeout(
    option: str, value: float | str | None, max_seconds: float = MAX_TIMEOUT_SECONDS
) -> float | None:
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and 0 <= float(value) <= max_seconds:
            return float(value)
    except TypeError, ValueError, OverflowError:
        pass
    raise LeashError(f"{option} takes seconds from 0 to {max_seconds:.0f}, not {value!r}")
