"""Servers that may hold a user's work, such as tmux, and matching a process to a program name."""

__lazy_modules__ = ["collections.abc", "leash_process.model.programs", "re"]

import re
from collections.abc import Callable
from dataclasses import dataclass

from .. import LOCATION_VARIABLES
from .criteria import TreeCriteria
from .disposition import DispositionKind
from .evidence import Evidence, MultiplexerUsage
from .process import Process, ProcessMap, ProcessSnapshot
from .programs import get_script_name

_SSH_FLAGS_WITHOUT_VALUE = "46AaCfGgKkMNnqsTtVvXxYy"
_SSH_MASTER_MODES = ("yes", "true", "ask", "auto", "autoask")
_BROWSER_RENDERER_FLAGS = ("--type=renderer", "-contentproc")
_GENERATED_PATH_PATTERN = r"\d|/\.?tmp[^/]{6}|^(/private)?(/var)?/tmp/.+/"
"""It has a number, or a name as from mktemp, or is in a subdirectory of a temporary directory."""

type _Predicate = Callable[[Process], bool]
type _SocketFinder = Callable[[Process, Evidence], str | None]
type _SparingRule = Callable[[Process, TreeCriteria, ProcessSnapshot, Evidence], str]


@dataclass(frozen=True)
class KnownServer:
    is_server: _Predicate
    """False for the program's clients."""
    get_sparing_reason: _SparingRule
    """Returns "" if this server is not to be spared."""
    kind: DispositionKind = DispositionKind.SPARED
    window_variable: str = ""
    """For a multiplexer: the variable that it sets in its windows."""


def _get_program_name(process: Process) -> str:
    return get_basename(process.argv[0]) if process.argv else process.name


def _is_tmux_server(process: Process) -> bool:
    is_daemon = process.name == "tmux" and process.session_id == process.pid
    return process.name == "tmux: server" or is_daemon


def _is_screen_server(process: Process) -> bool:
    return _get_program_name(process) == "SCREEN"


def _is_zellij_server(process: Process) -> bool:
    return _get_program_name(process) == "zellij" and "--server" in process.argv


def _is_emacs_daemon(process: Process) -> bool:
    options = (a.lstrip("-").partition("=")[0] for a in process.argv if a.startswith("-"))
    is_daemon = any(option in ("daemon", "bg-daemon", "fg-daemon") for option in options)
    return is_daemon and _get_program_name(process).lower().startswith("emacs")


def _is_pm2_daemon(process: Process) -> bool:
    title = " ".join(process.argv[:5])
    return title.startswith("PM2 v") and "God Daemon" in title


def _is_gpg_agent(process: Process) -> bool:
    return process.name == "gpg-agent" and "--daemon" in process.argv


def _is_git_credential_cache(process: Process) -> bool:
    return any(argument.endswith("credential-cache--daemon") for argument in process.argv[:2])


def _is_claude_daemon(process: Process) -> bool:
    """Its executable may be named after its version. It exits when it has no task or client."""
    return process.argv[1:3] == ["daemon", "run"] and "claude" in process.argv[0]


def _find_watchman_socket(watchman: Process, evidence: Evidence) -> str | None:
    """The directory USER-state is omitted from the path: it is fixed, even in /tmp."""
    paths = _list_listening_addresses(watchman, evidence)
    return re.sub(r"/[^/]+-state/sock$", "/sock", paths[0]) if paths else None


def _find_gpg_socket(agent: Process, evidence: Evidence) -> str:
    """The socket may really be in a runtime directory, but there is one for each home directory."""
    environment = agent.environment or {}
    default_directory = environment.get("GNUPGHOME") or environment.get("HOME", "")
    return f"{_find_option_value(agent, '--homedir') or default_directory}/S.gpg-agent"


def find_ssh_agent_socket(process: Process) -> str | None:
    """Of `ssh-agent -a /PATH`, whose descriptors only root can read. None for anything else."""
    path = _find_option_value(process, "-[cDds]*a") if process.name == "ssh-agent" else None
    return path if path and path.startswith("/") else None


def _find_option_value(process: Process, option_pattern: str) -> str | None:
    match = re.search(f"\0{option_pattern}[\0=]?([^\0]+)", "\0".join(process.argv))
    return match[1] if match else None


def _list_listening_addresses(process: Process, evidence: Evidence) -> list[str]:
    sockets = (evidence.sockets[each] for each in process.file_targets & evidence.sockets.keys())
    return [socket.address for socket in sockets if socket.is_listening]


def _is_fixed_path(path: str, criteria: TreeCriteria) -> bool:
    """Whether every session would choose it, so that the servers on it cannot accumulate.

    A prefix that the adapter was started with, such as HOME, is fixed whatever its name.
    """
    inherited = (line.partition("=") for line in criteria.report.inherited_variables.split("\n"))
    for name, _, value in inherited:
        prefix = value.rstrip("/")
        if name in LOCATION_VARIABLES and prefix and f"{path}/".startswith(f"{prefix}/"):
            equivalent = ("/tmp" if name == "TMPDIR" else "~") + path.removeprefix(prefix)
            if not re.search(_GENERATED_PATH_PATTERN, equivalent):
                return True
    return not re.search(_GENERATED_PATH_PATTERN, path)


def _build_user_daemon(
    is_server: _Predicate,
    find_socket: _SocketFinder,
    kind: DispositionKind = DispositionKind.SPARED,
) -> KnownServer:
    def get_sparing_reason(
        daemon: Process, criteria: TreeCriteria, snapshot: ProcessSnapshot, evidence: Evidence
    ) -> str:
        path = find_socket(daemon, evidence)
        is_fixed = path and path.startswith("/") and _is_fixed_path(path, criteria)
        return "it is on a fixed socket, so it may hold the user's state" if is_fixed else ""

    return KnownServer(is_server, get_sparing_reason, kind)


def _get_multiplexer_reason(
    server: Process, criteria: TreeCriteria, snapshot: ProcessSnapshot, evidence: Evidence
) -> str:
    usage = evidence.multiplexer_usage.get(server.pid, MultiplexerUsage())
    if usage.name == "default":
        return "it has the default name, so anybody's work may be in it"
    if usage.was_attached:
        return "somebody may have attached to it"
    if usage.session_count > 1 and not any(map(str.isdigit, usage.name)):
        return "it has several sessions under a fixed name, which other agents may share"
    return ""


def _get_ssh_reason(
    ssh: Process, criteria: TreeCriteria, snapshot: ProcessSnapshot, evidence: Evidence
) -> str:
    """A control master binds its socket to PATH.<16 random characters>, and then renames it."""
    is_master = any(path[-17:-16] == "." for path in _list_listening_addresses(ssh, evidence))
    has_sockets = ssh.file_targets & evidence.sockets.keys()
    if is_master or (not has_sockets and _requests_control_master(ssh.argv)):
        return "it is an ssh control master"
    return ""


def _get_pm2_reason(
    daemon: Process, criteria: TreeCriteria, snapshot: ProcessSnapshot, evidence: Evidence
) -> str:
    """An app has the environment of the client that started it; in cluster mode, in `pm2_env`."""
    for app in snapshot.get_children(daemon):
        pm2_env = (app.environment or {}).get("pm2_env")
        is_own_app = app.ids == criteria.ids if pm2_env is None else criteria.ids[0] in pm2_env
        if not app.is_zombie and app.argv and not is_own_app:
            return f"it runs an app that did not come from this session, PID {app.pid}"
    return ""


MULTIPLEXERS = {
    name: KnownServer(is_server, _get_multiplexer_reason, window_variable=variable)
    for name, is_server, variable in (
        ("tmux", _is_tmux_server, "TMUX"),
        ("screen", _is_screen_server, "STY"),
        ("zellij", _is_zellij_server, "ZELLIJ_SESSION_NAME"),
    )
}
KNOWN_SERVERS = MULTIPLEXERS | {
    "ssh": KnownServer(lambda process: process.name == "ssh", _get_ssh_reason),
    "emacs": KnownServer(_is_emacs_daemon, lambda *_: "it is an Emacs daemon"),
    "pm2": KnownServer(_is_pm2_daemon, _get_pm2_reason, DispositionKind.NEEDED),
    "claude-daemon": KnownServer(_is_claude_daemon, lambda *_: "it is Claude's background service"),
    "watchman": _build_user_daemon(lambda p: p.name == "watchman", _find_watchman_socket),
    "gpg-agent": _build_user_daemon(_is_gpg_agent, _find_gpg_socket),
    "git-credential-cache": _build_user_daemon(_is_git_credential_cache, lambda p, _: p.argv[-1]),
    # It does not exit when a later one replaces its socket, so that is checked at each scan.
    "ssh-agent": _build_user_daemon(
        lambda p: p.name == "ssh-agent",
        lambda p, evidence: (
            None if p.pid in evidence.unreachable_pids else find_ssh_agent_socket(p)
        ),
        DispositionKind.NEEDED,
    ),
}


def get_multiplexer_name(process: Process) -> str:
    """Return a key of MULTIPLEXERS, or "" if `process` is not a multiplexer's server."""
    return next((name for name, server in MULTIPLEXERS.items() if server.is_server(process)), "")


def find_unproven_ssh(
    criteria: TreeCriteria, snapshot: ProcessSnapshot, members: ProcessMap
) -> list[Process]:
    """Without a tag, an ssh that hides its environment is not a member, although its proxy is."""
    candidates = () if criteria.report.tag else snapshot.by_ids.get((None, None), ())
    recent = (p for p in candidates if p.start_ticks >= criteria.min_start_ticks)
    return [p for p in recent if p.name == "ssh" and p.environment is None and p.pid not in members]


def exclude_browsers(job: list[Process]) -> list[Process]:
    """An open page keeps a browser busy for ever, so only what drives it can be at work."""
    renderers = [p for p in job if any(f in a for a in p.argv for f in _BROWSER_RENDERER_FLAGS)]
    pids = {pid for renderer in renderers for pid in (renderer.pid, renderer.parent_pid)}
    names = {process.name for process in job if process.pid in pids}
    return [process for process in job if process.name not in names]


def is_macos_application(process: Process) -> bool:
    """False for a helper, or a Python, inside another application's bundle."""
    bundle, _, inner_path = "".join(process.argv[:1]).rpartition(".app/")
    is_helper = ".framework/" in bundle or "/Contents/Frameworks/" in bundle
    return bool(bundle) and inner_path.rpartition("/")[0] == "Contents/MacOS" and not is_helper


def get_window_variables(job: Process, criteria: TreeCriteria) -> dict[str, str]:
    """Return the multiplexer variables of `job`, except those inherited from the adapter."""
    names = (server.window_variable for server in MULTIPLEXERS.values())
    values = {n: job.get_own_variable(n, criteria.report.inherited_variables) for n in names}
    return {name: value for name, value in values.items() if value}


def parse_server_pids(variables: dict[str, str]) -> set[int]:
    """tmux sets TMUX=socket,PID,session in its windows, and screen sets STY=PID.name."""
    tmux_pid = "".join(variables.get("TMUX", "").split(",")[-2:-1])
    screen_pid = variables.get("STY", "").split(".")[0]
    return {int(text) for text in (tmux_pid, screen_pid) if text.isdecimal() and len(text) < 10}


def parse_tmux_socket(variables: dict[str, str]) -> str:
    return variables.get("TMUX", "").rsplit(",", 2)[0]


def is_window_of(server: Process, variables: dict[str, str]) -> bool:
    """Whether a process with these window variables was started in a window of `server`."""
    name = variables.get("ZELLIJ_SESSION_NAME")
    has_name = _is_zellij_server(server) and any(get_basename(a) == name for a in server.argv)
    return has_name or server.pid in parse_server_pids(variables)


def matches_program(process: Process, name: str) -> bool:
    """Whether it is the program or script `name`. Of a multiplexer, only the server matches."""
    if name == "ssh":
        return process.name == "ssh" and _requests_control_master(process.argv)
    if name in KNOWN_SERVERS and KNOWN_SERVERS[name].is_server(process):
        return True
    if name in MULTIPLEXERS:
        return False
    return name in (process.name, _get_program_name(process), get_script_name(process))


def _requests_control_master(argv: list[str]) -> bool:
    if argv and argv[0].startswith("ssh: ") and argv[0].rstrip().endswith("[mux]"):
        return True
    remaining, positional_count = iter(argv[1:]), 0
    for argument in remaining:
        if not argument.startswith("-"):
            positional_count += 1
            if positional_count > 1:  # the remote command starts here
                break
            continue
        option_with_value = argument[1:].lstrip(_SSH_FLAGS_WITHOUT_VALUE)
        value = option_with_value[1:] or (next(remaining, "") if option_with_value else "")
        setting = value.lower().replace("=", " ").split()
        if "M" in argument.removesuffix(option_with_value) or (
            setting[:1] == ["controlmaster"] and setting[-1] in _SSH_MASTER_MODES
        ):
            return True
    return False


def get_basename(path: str) -> str:
    return path.rpartition("/")[2]
