"""The schema of sessions.db. A file's format is the number of migrations applied to it."""

MIGRATIONS = (
    """
    CREATE TABLE sessions (
        key TEXT PRIMARY KEY, agent_id TEXT, owner_session_key TEXT, spawned_by TEXT,
        parent_session_key TEXT, backend TEXT, gateway_instance_id TEXT, created_at INTEGER,
        lease_id TEXT, acp_session_id TEXT) WITHOUT ROWID;
    CREATE INDEX by_agent ON sessions (agent_id);
    CREATE INDEX by_owner ON sessions (owner_session_key);
    CREATE INDEX by_spawner ON sessions (spawned_by);
    CREATE INDEX by_parent ON sessions (parent_session_key);
    CREATE TABLE messages (seq INTEGER PRIMARY KEY, key TEXT, body TEXT);
    CREATE INDEX by_session ON messages (key);
    CREATE TABLE discarded_records (key TEXT PRIMARY KEY) WITHOUT ROWID
    """,
    # identity:          a random id that distinguishes this file from a replacement.
    # conversations:     an ACP session's settings. Messages with seq > opened_after are its turns.
    # messages.lease_id: the lease of the adapter producing the message, until its turn ends.
    # parts:             text appended to a message's body, so a long message is written only once.
    """
    CREATE TABLE identity AS SELECT hex(randomblob(16)) AS id;
    CREATE TABLE conversations (
        key TEXT PRIMARY KEY, acp_session_id TEXT, opened_after INTEGER, settings TEXT);
    ALTER TABLE messages ADD COLUMN id TEXT;
    ALTER TABLE messages ADD COLUMN lease_id TEXT;
    ALTER TABLE messages ADD COLUMN tool_calls TEXT;
    CREATE UNIQUE INDEX by_id ON messages (id);
    CREATE TABLE parts (seq INTEGER PRIMARY KEY, key TEXT, message_id TEXT, text TEXT);
    CREATE INDEX by_message ON parts (key, message_id)
    """,
)
