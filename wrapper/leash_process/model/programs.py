"""The script that a process runs, and its display name. Other arguments can contain secrets."""

from dataclasses import dataclass, replace
from itertools import takewhile

from .process import Process


@dataclass(frozen=True, kw_only=True)
class _Interpreter:
    """Each field is a list of options, separated by spaces. Those of one letter can be combined."""

    inline_code_options: str = ""
    """The code is an argument or comes from stdin, so there is no script."""
    value_options: str = ""
    module_options: str = ""
    """Their value names what to run."""
    subcommands: str = ""
    """They may precede the script."""


_NODE = _Interpreter(
    inline_code_options="-e -p --eval --print eval",
    value_options="-r -C --require --import --loader --experimental-loader --conditions "
    "--env-file --config --cwd",
)
_SHELL = _Interpreter(inline_code_options="-c -s", value_options="-o -O +o +O --rcfile --init-file")
_INTERPRETERS = {
    **dict.fromkeys(("node", "nodejs"), _NODE),
    "bun": replace(_NODE, subcommands="run x"),
    "deno": _Interpreter(
        inline_code_options="eval", value_options="-c --config --import-map", subcommands="run x"
    ),
    **dict.fromkeys(("sh", "bash", "dash", "zsh"), _SHELL),
    "python": _Interpreter(inline_code_options="-c", value_options="-W -X", module_options="-m"),
    "ruby": _Interpreter(inline_code_options="-e", value_options="-r -I -C"),
    "perl": _Interpreter(inline_code_options="-e -E", value_options="-I -M -m"),
    "php": _Interpreter(inline_code_options="-r", value_options="-c -d -S -t"),
    "java": _Interpreter(
        value_options="-cp -classpath -p -D -X -agentlib -javaagent --class-path --module-path "
        "--add-opens --add-exports",
        module_options="-jar -m",
    ),
}
_SCRIPT_SUFFIXES = (
    *(".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx"),
    *(".py", ".sh", ".rb", ".pl", ".php", ".jar"),
)
_MAX_NAME_LENGTH = 15  # the kernel truncates a process's name to this


def describe_program(process: Process) -> str:
    """Return a name such as `node vite`, `python http.server` or `redis-server`."""
    executable, interpreter = _identify_executable(process)
    script_path, is_certain = _find_script(process)
    if is_certain and (script := _shorten_path(script_path)):
        return f"{executable} {script}"
    is_truncated = len(process.name) == _MAX_NAME_LENGTH and executable.startswith(process.name)
    if (is_truncated and " " not in executable) or (
        interpreter and process.name.endswith("MainThread")
    ):
        return executable
    return process.name


def get_script_name(process: Process) -> str:
    """Return the base name of the script or module that it runs, or "" if it has none."""
    script_path, _ = _find_script(process)
    return _get_file_name(script_path)


def _identify_executable(process: Process) -> tuple[str, _Interpreter | None]:
    name = _get_file_name(process.argv[0]) if process.argv else ""
    return name, _INTERPRETERS.get(name.lower().removesuffix(".exe").rstrip("0123456789."))


def _find_script(process: Process) -> tuple[str, bool]:
    """Return its path or "", and whether that is certain.

    The argument after an unknown long option may be that option's secret value.
    """
    _, interpreter = _identify_executable(process)
    if not interpreter:
        return "", False
    inline_code, with_value, module, subcommands = map(str.split, vars(interpreter).values())
    remaining, may_be_value = iter(filter(None, process.argv[1:])), False
    for argument in remaining:
        option, value = _split_option(argument, [*inline_code, *with_value, *module])
        if argument == "-" or option in inline_code:
            words = next(remaining, "").split() if (interpreter, option) == (_SHELL, "-c") else []
            return words[0] if len(words) == 1 else "", False  # as in `sh -c ./job.sh`
        if option:
            value = value or next(remaining, "")
            if option in module:
                return value, True
        elif argument.startswith("-"):
            may_be_value = argument.startswith("--") and "=" not in argument and argument != "--"
        elif argument not in subcommands:
            is_in_bin = "/bin/" in argument or "/.bin/" in argument
            is_script = is_in_bin or argument.endswith(_SCRIPT_SUFFIXES)
            return argument, is_script or not may_be_value
    return "", False


def _split_option(argument: str, known_options: list[str]) -> tuple[str, str]:
    """Return the first known option in `argument` and the text after it, or two empty strings."""
    name, _, value = argument.partition("=")
    if name in known_options:
        return name, value
    if argument.startswith("-") and not argument.startswith("--"):
        for index, letter in enumerate(takewhile(str.isalnum, argument[1:]), 2):
            if f"-{letter}" in known_options:
                return f"-{letter}", argument[index:]
    return "", ""


def _shorten_path(path: str) -> str:
    """Return the npm package that contains `path`, or else its base name."""
    path = path.replace("\\", "/").partition("?")[0]
    _, separator, inner_path = path.rpartition("node_modules/")
    directories = inner_path.split("/")[:-1]
    if separator and directories and not inner_path.startswith("."):
        return "/".join(directories[: 2 if inner_path.startswith("@") else 1])
    return _get_file_name(path)


def _get_file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]
