"""`acp-leash proxy`: its options, which are those of `run` and one more."""

# They are imported while the adapter starts, and after `block_optional_imports`.
__lazy_modules__ = ["asyncio", "leash_controller.proxy.server"]

import asyncio
import os

from leash_launcher import Launch, State, launch
from leash_process import EXIT_FAILED, LeashError, system
from leash_process.config import read_config, resolve_idle_timeout
from leash_process.model.policy import Policy
from leash_process.reporter import print_warnings
from leash_process.request import RUN_OPTIONS, parse_request, split_options, validate_command

from ..proxy.server import serve_client
from .optional_imports import block_optional_imports

_IDLE_OPTION = "--idle-timeout"


def run_proxy(arguments: list[str]) -> int:
    def launch_adapter() -> Launch:
        """The error has been printed when this raises."""
        try:
            return launch(
                state, request.command, session_key=request.session_key, env=env, **options
            )
        except LeashError as error:
            if error.status == EXIT_FAILED:  # the wrapper itself reports a failed exec
                print_warnings(str(error))
            raise

    block_optional_imports()
    system.reserve_standard_descriptors()
    owner_pid, variables = system.getppid(), system.get_caller_environment().items()
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in variables}
    request = parse_request(arguments, (*RUN_OPTIONS, "--state-dir", _IDLE_OPTION))
    validate_command(request.command)
    options = Policy.parse(f"{read_config()}/{request.policy}").get_arguments()
    idle_seconds = resolve_idle_timeout(dict(split_options(arguments)[0]).get(_IDLE_OPTION))
    with State(request.state_directory) as state:
        try:
            first = launch_adapter()
        except LeashError as error:
            return error.status
        system.set_process_title("acp-leash proxy", has_runtime=False)  # `pkill python` misses it
        return asyncio.run(serve_client(state, first, launch_adapter, idle_seconds, owner_pid))
