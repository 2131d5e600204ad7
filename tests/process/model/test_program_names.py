"""The program name that `ps` shows. It never contains an argument that could be a secret."""

import shlex

import pytest

from leash_process.model.programs import describe_program
from support.process_tables import make_process


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("node /p/node_modules/vite/bin/vite.js --port 3000", "node vite"),
        ("node /p/node_modules/.bin/vite", "node vite"),
        ("node /p/node_modules/.pnpm/a@1/node_modules/@s/mcp/dist/index.js secret", "node @s/mcp"),
        ("node --require ./hook.js --inspect server.mjs secret", "node server.mjs"),
        ("node --no-warnings /usr/bin/claude-agent-acp", "node claude-agent-acp"),
        ("node --unknown secret server.js", "node"),
        ("node -e secret.js", "node"),
        ("node --eval=secret other", "node"),
        ("node - secret", "node"),
        (r"'C:\n\node.exe' 'C:\p\node_modules\vite\bin\vite.js'", "node.exe vite"),
        ("deno run --allow-net main.ts", "deno main.ts"),
        ("/usr/bin/python3.12 -W ignore -um http.server 80", "python3.12 http.server"),
        ("python -mhttp.server secret", "python http.server"),
        ("python -ISc secret", "python"),
        ("python -Wonce manage.py", "python manage.py"),
        ("bash -lc secret", "bash"),
        ("bash -euo pipefail ./build.sh secret", "bash build.sh"),
        ("java -Dkey=secret -cp lib -jar app.jar secret", "java app.jar"),
        ("no-interpreter --password secret", "MainThread"),
        ("'npm exec secret'", "MainThread"),
    ],
)
def test_name_is_the_interpreter_and_its_script(command, expected):
    process = make_process(10, 1, 10, name="MainThread", argv=shlex.split(command))
    assert describe_program(process) == expected
