from enum import StrEnum


class KeeperEvent(StrEnum):
    """What wakes a keeper. One that starts a teardown is stored as the lease's `cause`."""

    TERMINATION_REQUESTED = "asked to end"
    FRONT_DIED = "front died"
    OWNER_EXITED = "owner exited"
    ADAPTER_EXITED = "adapter exited"
    STDOUT_CLOSED = "nobody reads stdout"
    TERMINAL_HUNG_UP = "terminal hung up"
    STDIN_CLOSED = "input ended"
