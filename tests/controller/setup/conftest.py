import pytest

from support.client_home import CLAUDE_PACKAGE, OPENCLAW_PLUGIN, ClientHome


@pytest.fixture
def home(tmp_path):
    """Zed has cached its registry, and OpenClaw has its plugin. No client has settings yet."""
    home = ClientHome(tmp_path / "my home")
    home.install_program("npx")
    home.write_zed_registry({"claude-acp": {"npx": {"package": f"{CLAUDE_PACKAGE}@1.2.3"}}})
    home.write_file(f"{OPENCLAW_PLUGIN}/package.json", {"dependencies": {CLAUDE_PACKAGE: "0.9.0"}})
    return home
