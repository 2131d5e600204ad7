"""Only the `system` package and `native` test the platform. Import contracts enforce the rest."""

import re

import pytest

from support import REPOSITORY_ROOT

pytestmark = pytest.mark.posix_only("is platform-independent, so one run suffices")

PLATFORM_CHECK = re.compile(
    r"sys\.platform|os\.name|os\.uname|import platform|ACP_LEASH_BACKEND|/proc/"
    r"|BACKEND\s*(==|!=|in\b|not in\b)"
)


def test_only_system_package_and_native_check_platform():
    matching_paths = [
        path.relative_to(REPOSITORY_ROOT)
        for directory in ("wrapper", "launcher", "controller")
        for path in REPOSITORY_ROOT.glob(f"{directory}/**/*.py")
        if PLATFORM_CHECK.search(path.read_text())
    ]
    other_paths = [path.as_posix() for path in matching_paths if "system" not in path.parts]
    assert other_paths == ["wrapper/leash_process/native.py"]
