"""An editor that runs a real adapter behind `acp-leash proxy`, and reads the proxy's status."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

from . import TIMEOUT_SECONDS
from .editor import Editor, build_proxy_command
from .mock_model import serve_mock_model
from .processes import wait_until_readable

_POLL_INTERVAL_SECONDS = 0.02


def select_option(request, kind):
    """Return the result that answers the permission `request` with its option of `kind`."""
    option_id = next(x["optionId"] for x in request["params"]["options"] if x["kind"] == kind)
    return {"outcome": {"outcome": "selected", "optionId": option_id}}


class RealEditor(Editor):
    """It answers permission requests with `permission_kind`, or not at all if that is None."""

    def __init__(self, command, env, model_requests, **popen_options):
        super().__init__(command, self._answer_permission, env=env, **popen_options)
        self.env, self.model_requests, self.permission_kind = env, model_requests, "allow_once"

    def list_permission_requests(self):
        return [x for x in self.messages if x.get("method") == "session/request_permission"]

    def get_model_request(self, prompt):
        """Return the last request with `prompt`. Those without tools generate titles."""
        return [x for x in self.model_requests if x.get("tools") and prompt in json.dumps(x)][-1]

    def read_statuses(self):
        """Return the proxy's status entries, by session id."""
        directory = Path(self.env["ACP_LEASH_STATE_DIR"], "proxies")
        paths = (x for x in directory.glob(f"{self.process.pid}-*") if not x.suffix)
        statuses = (x for path in paths for x in json.loads(path.read_text())["sessions"])
        return {status["session_id"]: status for status in statuses}

    def get_state(self, session_id):
        return self.read_statuses().get(session_id, {}).get("state")

    def wait_until(self, predicate):
        """Poll `predicate` while reading the agent's messages, and return its first true result."""
        deadline = time.monotonic() + TIMEOUT_SECONDS * 3
        while not (result := predicate()):
            assert time.monotonic() < deadline, f"timeout; statuses: {self.read_statuses()}"
            if self._lines or wait_until_readable(self.process.stdout, _POLL_INTERVAL_SECONDS):
                self._dispatch_message(self.read())
        return result

    def wait_until_suspended(self, *session_ids):
        self.wait_until(lambda: all(self.get_state(x) == "asleep" for x in session_ids))

    def _answer_permission(self, request):
        if request["method"] == "session/request_permission" and self.permission_kind:
            return select_option(request, self.permission_kind)
        return None


@contextmanager
def start_editor(machine, agent, *options, claude_settings=None, **popen_options):
    """Yield a `RealEditor` whose proxy has `options`. The agents keep their default permissions."""
    requests, settings = [], {"permissions": {}} | (claude_settings or {})
    with serve_mock_model(machine.home, settings, requests.append) as env:
        del env["INITIAL_AGENT_MODE"]
        command = build_proxy_command([agent.program], *options)
        with RealEditor(command, env, requests, cwd=machine.home, **popen_options) as editor:
            yield editor
