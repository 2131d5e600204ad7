"""`acp-leash setup`, and the part of `doctor` that reports on clients."""

from argparse import Namespace

from leash_launcher.state_directory import resolve_state_directory
from leash_process import LeashError, escape_unprintable

from ..reaping.outcome import EXIT_REFUSED
from ..reaping.verify import Check
from ..setup.clients import CLIENTS, Client
from ..setup.files import write_changes
from ..setup.instructions import plan_instructions
from ..setup.prefix import Prefixer
from ..setup.settings import SettingsPlan


def run_setup(options: Namespace) -> int:
    prefixer = Prefixer(resolve_state_directory(options.state_dir))
    plans = [SettingsPlan(client, prefixer) for client in _select_clients(options.clients)]
    if not plans:
        print(f"None of these clients is installed: {', '.join(CLIENTS)}.")
    has_stale_entry = False
    for plan in plans:
        checks = plan.undo() if options.undo else plan.protect_agents()
        unchanged = [check for check in checks if check.name not in plan.changed_names]
        has_stale_entry |= any(check.passed is False for check in unchanged)
        lines = [f"{check.name}: {check.detail}" for check in unchanged]
        _print_section(f"{plan.client.name}: {plan.change.path}", lines + plan.change.diff)
    wrappers = [f"+ {path}" for path in prefixer.missing_wrappers]
    _print_section("wrappers, for agents that are recognised by their program's name:", wrappers)

    plans = [plan for plan in plans if plan.changed_names]
    if (plans or wrappers) and not options.dry_run:
        if not _confirm("Change these settings?", options):
            print("Nothing was changed. --yes makes the changes without asking.")
            return EXIT_REFUSED
        prefixer.generate_wrappers()
        write_changes([plan.change for plan in plans])
        for plan in plans:
            note = "restored." if options.undo else f"changed. {plan.client.note}"
            print(f"{plan.client.name}: settings {note}")
        print()

    is_partial_undo = options.undo and options.clients  # the other clients' agents need them
    instructions = [] if is_partial_undo else plan_instructions(prefixer.state_path, options.undo)
    for change in instructions:
        _print_section(f"instructions: {change.path}", change.diff)
    if instructions and not options.dry_run and _confirm("Change these instructions?", options):
        write_changes(instructions)

    if has_stale_entry and not wrappers:
        print("An entry is stale. Correct its path, or generate it again with `acp-leash wrap`.")
        return EXIT_REFUSED
    if not (plans or wrappers or instructions):
        print("Nothing to undo." if options.undo else "Nothing to change.")
    elif options.dry_run:
        print("Dry run: nothing was changed.")
    else:
        print("Done. `acp-leash doctor` lists the agents that are protected.")
    return 0


def check_clients(state_directory: str | None) -> list[Check]:
    """Return a check for each agent of each installed client."""
    checks = []
    for client in _select_clients([]):
        try:
            plan = SettingsPlan(client, Prefixer(resolve_state_directory(state_directory)))
            for check in plan.protect_agents():
                advice = "; run acp-leash setup" if check.name in plan.changed_names else ""
                name = f"{client.name}: {check.name}"
                checks.append(Check(name, check.passed, check.detail + advice))
        except (LeashError, OSError) as error:
            checks.append(Check(client.name, None, str(error)))
    return checks


def _select_clients(names: list[str]) -> list[Client]:
    """Return the named clients, or else all that are installed."""
    for name in names:
        if name not in CLIENTS:
            raise LeashError(f"unknown client {name!r}; choose from {', '.join(CLIENTS)}")
        if not CLIENTS[name].is_installed():
            path = CLIENTS[name].get_settings_path()
            raise LeashError(f"{name} is not installed: {path} does not exist")
    return [x for name, x in CLIENTS.items() if name in (names or CLIENTS) and x.is_installed()]


def _confirm(question: str, options: Namespace) -> bool:
    try:
        return options.yes or input(f"{question} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def _print_section(heading: str, lines: list[str]) -> None:
    if lines:
        print("\n  ".join(map(escape_unprintable, [heading, *lines])), end="\n\n")
