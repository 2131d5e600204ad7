import pytest

from support import REPOSITORY_ROOT
from support.mock_model import serve_mock_model


@pytest.fixture
def model_requests():
    return []


@pytest.fixture
def agent_env(machine, model_requests):
    """The environment of a user whose agents use the mock model, and whose npx finds them."""
    if not machine:
        return None
    (machine.home / "node_modules").symlink_to(REPOSITORY_ROOT / ".tools/node_modules")
    settings = {"permissions": {}}  # Claude's default, under which it asks for shell commands
    env = machine.enter_context(serve_mock_model(machine.home, settings, model_requests.append))
    del env["INITIAL_AGENT_MODE"]
    return env | machine.env
