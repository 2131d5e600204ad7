"""The subcommands, with their options and help."""

__lazy_modules__ = ["leash_controller.cli.optional_imports", "leash_controller.cli.wrap"]

import io
import sys
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from importlib import import_module
from typing import NoReturn

from leash_launcher import __version__
from leash_process import LeashError, system
from leash_process.request import RUN_OPTIONS

from . import has_help_option
from .optional_imports import block_optional_imports
from .wrap import run_wrap, split_wrap_name

_HANDLER_MODULES = {
    **dict.fromkeys(("verify", "close", "reap", "spare", "kill", "log"), "commands"),
    **{name: name for name in ("ps", "setup", "doctor", "demo", "agent", "plugin")},
}
"""Where each subcommand's `run_NAME` is. It is imported on demand, since `agent` loads the SDK."""
_EXIT_STATUS_HELP = """\
exit status: 0 done; 1 refused, or something is left; 3 no such lease; 125 acp-leash failed.
`run` exits as its adapter does, with 126 if that cannot be executed and 127 if it is not found."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LeashError(f"{message}; see {self.prog} --help")


def dispatch_command(arguments: list[str]) -> int:
    """Run the subcommand `arguments[0]`, and return its exit status."""
    if arguments[:1] == ["wrap"]:
        name, run_arguments = split_wrap_name(arguments[1:])
        if not has_help_option(run_arguments):
            return run_wrap(name, run_arguments)
        arguments = ["wrap", "--help"]
    if arguments[:1] == ["serve"]:
        block_optional_imports()  # first, since building a parser imports shutil
        parser, serve_parser = _build_parsers()
        serve = import_module("..serve", __package__)  # on Python 3.14 this loads the SDK
        serve.add_flags(serve_parser)
        return int(serve.main(parser.parse_args(arguments)))
    parser, _ = _build_parsers()
    options = parser.parse_args(arguments or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.command not in ("setup", "doctor", "demo", "agent"):  # must outlive a broken pipe
        system.restore_default_sigpipe()  # so that `acp-leash ps | head` exits silently
    module = import_module(f".{_HANDLER_MODULES[options.command]}", __package__)
    return int(getattr(module, f"run_{options.command}")(options))


def _parse_target(text: str) -> tuple[int, bool]:
    """Return the number, and whether it is a port."""
    if not (digits := text.removeprefix(":")).isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a PID, or a colon and a port")
    return int(digits), digits != text


def _build_parsers() -> tuple[ArgumentParser, ArgumentParser]:
    """Return the main parser, and the subparser to which `serve` adds its own options."""
    parser = _Parser(
        prog="acp-leash",
        description="Owns the processes of ACP coding agents:\n"
        "no leak survives, no unrelated process is signalled, and no work is lost.",
        epilog=_EXIT_STATUS_HELP,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"acp-leash {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, usage: str | None = None) -> ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, usage=usage)
        if name not in ("demo", "agent"):
            text = f"default: $ACP_LEASH_STATE_DIR, else acp-leash in {system.get_state_home()}"
            command.add_argument("--state-dir", metavar="DIR", help=text.replace("%", "%%"))
        if name in ("ps", "verify", "close", "reap", "kill", "log", "doctor"):
            command.add_argument("--json", action="store_true", help="print JSON, for scripts")
        return command

    command = add_command("setup", "put acp-leash in front of the agents in clients' settings")
    clients_help = "acpx, zed, jetbrains or openclaw (default: all that are installed)"
    command.add_argument("clients", nargs="*", metavar="CLIENT", help=clients_help)
    command.add_argument("--dry-run", action="store_true", help="only print the changes")
    command.add_argument("--yes", action="store_true", help="make them without asking")
    command.add_argument("--undo", action="store_true", help="revert what setup has changed")

    usage = "%(prog)s [options] -- CMD..."
    proxy = add_command("proxy", "as run, for an editor: suspend and clean up each session", usage)
    idle_help = "suspend a session that is idle this long; 0 is never (default: 600)"
    proxy.add_argument("--idle-timeout", metavar="S", help=idle_help)
    for command in (  # only for their help: `parse_request` parses these
        proxy,
        add_command("run", "run an adapter under a lease", usage),
        add_command(
            "wrap",
            "generate an executable NAME that does as run does, and print its path",
            "%(prog)s NAME [options] -- CMD...",
        ),
    ):
        for option, (metavar, text) in RUN_OPTIONS.items():
            command.add_argument(option, metavar=metavar, help=text)
        command.epilog = (
            "Defaults are read from config.toml; `acp-leash doctor` prints its path. "
            'Example: acpx --agent "acp-leash run -- claude-agent-acp" exec hello'
        )

    command = add_command("ps", "list open leases with their live trees and resource use")
    scope = command.add_mutually_exclusive_group()
    scope.add_argument("--all", action="store_true", help="include ended leases, and every session")
    unmanaged_help = "instead list agents that have no lease, and what earlier ones left behind"
    scope.add_argument("--unmanaged", action="store_true", help=unmanaged_help)
    command.add_argument("--watch", action="store_true", help="refresh every two seconds")

    command = add_command("verify", "show the evidence for a lease, and the verdict")
    command.add_argument("lease", metavar="LEASE", help="a lease id or prefix, or a session key")

    command = add_command("close", "verify a lease and tear down its tree")
    command.add_argument("--spared", action="store_true", help="include its spared processes")
    target = command.add_mutually_exclusive_group(required=True)
    target.add_argument("lease", nargs="?", metavar="LEASE", help="as for verify")
    target.add_argument("--record", metavar="FILE", help="an acpx session record, with no lease")

    command = add_command("reap", "tear down trees whose owner or wrapper died; expire old leases")
    command.add_argument("--dry-run", action="store_true", help="only print what would be done")
    command.add_argument("--keep", metavar="LEASE", help="skip this lease; named as for verify")

    usage = "%(prog)s [--detach] -- CMD... | %(prog)s PID"
    command = add_command("spare", "let a job outlive the session that it is in", usage)
    detach_help = "start CMD in the background, where the agent cannot kill it with its own jobs"
    command.add_argument("--detach", action="store_true", help=detach_help)
    command.add_argument("pid", type=int, metavar="PID", help="a running process of a lease")

    command = add_command("kill", "tear down one process of a lease, with its descendants")
    target_help = "a process of a lease, or the TCP port on which it listens"
    command.add_argument("target", type=_parse_target, metavar="PID|:PORT", help=target_help)

    command = add_command("log", "show recent teardowns and limit hits, with their reasons")
    command.add_argument("lease", nargs="?", metavar="LEASE", help="as for verify")

    add_command("plugin", "print the directory to give to `openclaw plugins install`")
    add_command("doctor", "test which guarantees hold here, and which agents are protected")
    add_command("demo", "kill an agent's owner, and show what is left")
    add_command("agent", "a toy ACP agent for experiments; prompt it with `help`")
    return parser, add_command("serve", "be a Gateway's controller: JSON-RPC 2.0 on stdio")
