"""Validation of what the controller sends to agents, against the SDK's schema."""

# It takes a second to import. In a conftest.py, pytest's search for fixtures would resolve it.
__lazy_modules__ = ["acp"]

from acp import schema

# By method: the SDK model of the controller's request params, or of its response to the agent.
SCHEMA_MODELS = {
    "initialize": "InitializeRequest",
    "authenticate": "AuthenticateRequest",
    "session/new": "NewSessionRequest",
    "session/load": "LoadSessionRequest",
    "session/resume": "ResumeSessionRequest",
    "session/list": "ListSessionsRequest",
    "session/status": "SessionStatusRequest",
    "session/fork": "ForkSessionRequest",
    "session/prompt": "PromptRequest",
    "session/cancel": "CancelNotification",
    "session/close": "CloseSessionRequest",
    "session/delete": "DeleteSessionRequest",
    "session/set_mode": "SetSessionModeRequest",
    "session/set_config_option": "SetSessionConfigOptionSelectRequest",
    "session/set_config_option boolean": "SetSessionConfigOptionBooleanRequest",
    "$/cancel_request": "CancelRequestNotification",
    "session/request_permission": "RequestPermissionResponse",
    "fs/read_text_file": "ReadTextFileResponse",
    "fs/write_text_file": "WriteTextFileResponse",
    "terminal/create": "CreateTerminalResponse",
    "terminal/output": "TerminalOutputResponse",
    "terminal/wait_for_exit": "WaitForTerminalExitResponse",
    "terminal/kill": "KillTerminalResponse",
    "terminal/release": "ReleaseTerminalResponse",
    "elicitation/create": "AcceptElicitationResponse",
}


def validate_message(method, message):
    """Assert that `message` round-trips through its SDK model with no field lost or coerced."""
    assert message["jsonrpc"] == "2.0"
    if "error" in message:
        schema.Error.model_validate(message["error"], strict=True)
    elif not method.startswith("_"):
        body = message["params" if "method" in message else "result"]
        name = SCHEMA_MODELS[f"{method} {body['type']}" if "type" in body else method]
        parsed = getattr(schema, name).model_validate(body, strict=True)
        assert parsed.model_dump(by_alias=True, exclude_unset=True) == body
