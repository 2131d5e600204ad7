"""The command line. `run` imports this module, so it must stay cheap to import."""

from leash_process.request import split_options


def has_help_option(arguments: list[str]) -> bool:
    """Whether `--help` precedes the command in `arguments`. A later one is the command's own."""
    options, _ = split_options(arguments)
    return any(option in ("-h", "--help") for option, _ in options)
