"""`--spare NAME` matches the script that an interpreter runs, whatever options precede it."""

import shlex

import pytest

from leash_process.model.known_servers import matches_program
from leash_process.model.programs import describe_program
from support.process_tables import make_process


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("train.py", "python3 -W ignore train.py", True),
        ("train.py", "python3 -X utf8 -u ./train.py", True),
        ("server.js", "node -r dotenv/config server.js", True),
        ("job.sh", "bash -euo pipefail job.sh", True),
        ("main.ts", "deno run --allow-net main.ts", True),
        ("main.ts", "deno run -r main.ts", True),
        ("job.rb", "ruby -W:no-deprecated job.rb", True),
        ("job.pl", "perl -i.prev job.pl", True),
        ("job.sh", "sh -c ./job.sh", True),
        ("indexer", "sh -c 'agent --cwd /home/indexer'", False),
        ("vite", "bash -s vite", False),
        ("app.jar", "java -cp lib -jar /opt/app.jar", True),
        ("server.js", r"'C:\n\node.exe' 'C:\p\server.js'", True),
        ("http.server", "python3 -m http.server", True),
        ("vite.js", "node /p/node_modules/vite/bin/vite.js", True),
        ("job", "bash --norc job", True),
        ("run", "sh ./run", True),
        ("run", "sh run argument", True),
        ("hook.js", "node --require hook.js server.js", False),
        ("train.py", "python3 lint.py train.py", False),
        ("train.py", "vim train.py", False),
    ],
)
def test_name_matches_only_the_script(name, command, expected):
    assert matches_program(make_process(10, 1, 10, argv=shlex.split(command)), name) is expected


def test_argument_of_script_named_like_a_subcommand_is_not_shown():
    assert describe_program(make_process(10, 1, 10, argv=["sh", "run", "secret"])) == "sh run"
