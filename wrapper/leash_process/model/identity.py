"""What identifies a process, and the scope in which that identity is valid.

Both are needed before the adapter's `exec`, so they are tuples and not dataclasses.
"""

from .entries import parse_integer


class Identity(tuple[int, int]):
    """A PID with its start time. Unlike a PID alone, it is never reused."""

    __slots__ = ()

    def __new__(cls, pid: int, start_ticks: int) -> Identity:
        return super().__new__(cls, (pid, start_ticks))

    @classmethod
    def parse(cls, text: str) -> Identity:
        pid, start_ticks = text.split(" ")
        return cls(parse_integer(pid), parse_integer(start_ticks))

    @property
    def pid(self) -> int:
        return self[0]

    @property
    def start_ticks(self) -> int:
        return self[1]

    def __str__(self) -> str:
        return f"{self.pid} {self.start_ticks}"


NULL_IDENTITY = Identity(0, 0)


class Host(tuple[str, str, str]):
    """A machine, one boot of it, and a PID namespace."""

    __slots__ = ()

    def __new__(cls, machine_id: str, boot_id: str, namespace: str) -> Host:
        return super().__new__(cls, (machine_id, boot_id, namespace))

    @classmethod
    def parse(cls, text: str) -> Host:
        machine_id, boot_id, namespace = text.split("\n")
        return cls(machine_id, boot_id, namespace)

    @property
    def machine_id(self) -> str:
        """The id, followed after spaces by any aliases that stored leases may contain."""
        return self[0]

    @property
    def boot_id(self) -> str:
        return self[1]

    @property
    def namespace(self) -> str:
        return self[2]

    def __str__(self) -> str:
        return "\n".join(self)

    def can_verify(self, other: Host) -> bool:
        """Whether the processes of `other` are visible here, or ended with an earlier boot."""
        if self.boot_id == other.boot_id:
            return self.namespace == other.namespace
        return other.machine_id.split(" ")[0] in self.machine_id.split(" ")
