"""The toy agent has what the proxy needs of an agent with many sessions."""

from support import LEASH
from support.editor import Editor


def test_cancel_and_close_end_only_the_named_sessions_turn(tmp_path):
    with Editor([LEASH, "agent"]) as editor:
        capabilities = editor.initialize()["agentCapabilities"]["sessionCapabilities"]
        assert {"close", "resume"} <= capabilities.keys()
        first_id, second_id = (editor.create_session(tmp_path) for _ in range(2))
        first_turn, second_turn = (editor.send_prompt(x, "hold") for x in (first_id, second_id))
        for _ in range(2):
            editor.read_notification()

        editor.notify("session/cancel", sessionId=first_id)
        assert editor.read_response(first_turn)["stopReason"] == "cancelled"
        assert editor.run_prompt(first_id, "hello") == "hello"
        assert not editor.has_response(second_turn)

        editor.close_session(second_id)
        assert editor.read_response(second_turn)["stopReason"] == "cancelled"
        editor.call("session/resume", sessionId=second_id, cwd=str(tmp_path), mcpServers=[])
        turn = editor.send_prompt(second_id, "hello")
        assert editor.read_response(turn)["stopReason"] == "end_turn"
