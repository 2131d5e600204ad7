"""The manual's Python examples run, and the links, tests and files that it references exist."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from support import LEASH, REPOSITORY_ROOT, TIMEOUT_SECONDS

pytestmark = pytest.mark.posix_only("is platform-independent, so one run suffices")

PAGES = {
    path: path.read_text()
    for pattern in ("README.md", "docs/*.md", "tests/README.md")
    for path in sorted(REPOSITORY_ROOT.glob(pattern))
}
SNIPPETS = re.findall(r"```python\n(.*?)```", "".join(PAGES.values()), re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_python_example_runs(code):
    body = textwrap.indent(code, " ")
    program = f"import asyncio\nasync def main():\n{body}\nasyncio.run(main())"
    env = os.environ | {"PATH": f"{os.path.dirname(LEASH)}:{os.environ['PATH']}"}
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=env, timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_references_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists() and (not anchor or anchor in get_anchors(target)), (file, anchor)
    for file, test_name in re.findall(r"`(\S+\.py)::(\w+)`", PAGES[page]):
        assert f"def {test_name}(" in (REPOSITORY_ROOT / "tests" / file).read_text()
    for file in re.findall(r"`((?:wrapper|launcher|controller|scripts)/[\w/.-]+)`", PAGES[page]):
        assert (REPOSITORY_ROOT / file).exists()
