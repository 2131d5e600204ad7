"""Resource limits on a whole tree, and the record of reaching one."""

from dataclasses import dataclass
from enum import StrEnum

from .. import LeashError
from .entries import escape, parse_integer, unescape

_UNIT_BYTES: dict[str, int] = {
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGT", 1)},
}
_SUFFIX_BYTES = {
    **{unit.lower(): size for unit, size in _UNIT_BYTES.items()},
    **{unit[:n].lower(): _UNIT_BYTES[unit] for unit in _UNIT_BYTES if "i" in unit for n in (1, 2)},
    "b": 1,
    "": 1,
}
_MAX_PROCESS_LIMIT = 2**22  # Linux's largest pid_max


class Resource(StrEnum):
    """Each value is a field of `Limits`, and the suffix of its `--max-` option."""

    MEMORY = "memory"
    PROCESSES = "processes"
    CPUS = "cpus"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """0 means unlimited."""

    memory: int = 0
    """Bytes, including swap."""
    processes: int = 0
    """Each thread counts as a process."""
    cpus: float = 0

    def format_limit(self, resource: Resource) -> str:
        """Return one limit as a user would write it, such as "1.5 GiB"."""
        if resource != Resource.MEMORY:
            return f"{getattr(self, resource):.10g}"
        for unit, size in sorted(_UNIT_BYTES.items(), key=lambda item: -item[1]):
            if self.memory >= size and self.memory * 4 % size == 0:
                return f"{self.memory / size:.10g} {unit}"
        return format_size(self.memory)


@dataclass(frozen=True)
class LimitHit:
    at_ms: int
    resource: Resource
    effect: str
    """What was killed or refused, for the user."""

    @classmethod
    def parse(cls, text: str) -> LimitHit:
        at_ms, resource, effect = text.split(" ", 2)
        return cls(parse_integer(at_ms), Resource(resource), unescape(effect))

    def __str__(self) -> str:
        return f"{self.at_ms} {self.resource} {escape(self.effect)}"

    def format_message(self, limits: Limits) -> str:
        limit = limits.format_limit(self.resource)
        return f"--max-{self.resource} {limit} was reached: {self.effect}"


def parse_limits(
    memory: int | str | None, processes: int | str | None, cpus: float | str | None
) -> Limits:
    """Validate limits given as numbers or as text. None means unlimited. Raises LeashError."""
    return Limits(
        memory=0 if memory is None else _parse_memory(str(memory)),
        processes=0 if processes is None else _parse_process_count(str(processes)),
        cpus=0 if cpus is None else _parse_cpu_count(str(cpus)),
    )


def format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _parse_memory(text: str) -> int:
    amount = text.lower().rstrip("kmgtib")
    size = _parse_decimal(amount.rstrip(" ")) * _SUFFIX_BYTES.get(text.lower()[len(amount) :], 0)
    if not 1e6 <= size < 2**60:
        raise LeashError(f"--max-memory takes a size from 1MB up, such as 512M or 2G, not {text!r}")
    return round(size)


def _parse_process_count(text: str) -> int:
    if text.isdecimal() and len(text) < 10 and 0 < int(text) <= _MAX_PROCESS_LIMIT:
        return int(text)
    raise LeashError(f"--max-processes takes a number from 1 to {_MAX_PROCESS_LIMIT}, not {text!r}")


def _parse_cpu_count(text: str) -> float:
    if 0.01 <= (count := _parse_decimal(text)) <= 10_000:
        return count
    raise LeashError(f"--max-cpus takes a number of cores from 0.01 to 10000, not {text!r}")


def _parse_decimal(text: str) -> float:
    """Return 0 unless `text` is digits with at most one decimal point."""
    return float(text) if text.replace(".", "", 1).isdecimal() else 0
