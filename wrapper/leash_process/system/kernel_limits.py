"""The limits that the operating system enforces on a tree, as a cgroup or a job object does."""

from ..model.limits import Limits, Resource


class KernelLimits:
    """This base class enforces none."""

    name = ""
    """For the user, such as "a systemd scope"."""
    enforced_resources: tuple[Resource, ...] = ()
    kills_for_memory = False
    """At the memory limit it kills a process. Otherwise it refuses the allocation."""

    def __init__(self, unavailable_reason: str = "") -> None:
        self.unavailable_reason = unavailable_reason
        """Why the other resources are not enforced."""

    def add_current_process(self) -> None:
        """A forked adapter calls it before its exec, so that no child starts outside."""

    def read_hit_counts(self) -> dict[Resource, int]:
        """Return the total number of kills or refusals so far."""
        return {}

    def set_limits(self, limits: Limits) -> None:
        """Replace the limits of `enforced_resources`."""

    def set_kill_bias(self, pid: int, bias: float) -> None:
        """If it `kills_for_memory`: count `pid` as larger by this fraction of the limit."""

    def close(self) -> None:
        """Call it when the tree is empty."""
