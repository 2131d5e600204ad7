"""`acp-leash plugin`: prepares the OpenClaw plugin for `openclaw plugins install`."""

import json
import os
from argparse import Namespace
from pathlib import Path

from leash_launcher import State, __version__
from leash_launcher.files import write_atomically

from ..setup.prefix import find_executable

_SOURCE_DIRECTORY = Path(__file__).parents[1] / "openclaw"


def run_plugin(options: Namespace) -> int:
    """Print the path of a copy, since OpenClaw refuses the hard links that uv installs."""
    files = {path.name: path.read_bytes() for path in _SOURCE_DIRECTORY.glob("*.js*")}
    package = json.loads(files["package.json"]) | {"version": __version__}
    manifest = json.loads(files["openclaw.plugin.json"])
    # A Gateway that runs as a service has a short PATH.
    manifest["configSchema"]["properties"]["executable"]["default"] = find_executable()
    for name, content in (("package.json", package), ("openclaw.plugin.json", manifest)):
        files[name] = json.dumps(content, indent=2).encode()
    with State(options.state_dir) as state:
        directory = os.path.join(state.path, "openclaw-plugin")
    for name, data in files.items():
        write_atomically(os.path.join(directory, name), data)
    print(directory)
    return 0
