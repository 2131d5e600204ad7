// A minimal Gateway in Node, built on `acp-leash serve` and the toy agent.
// With --stay it blocks in mid-turn, so that you can signal it and check for leaked processes.
import { startServe } from "../controller/leash_controller/openclaw/serve-client.js";

const PARENT_KEY = "agent:toy:acp:example";
const CHILD_KEY = "agent:toy:subagent:helper";
const AGENT_PARAMS = {
  agentId: "toy",
  command: ["acp-leash", "agent"],
  inheritEnv: ["PATH", "HOME"], // an allowlist, so the agent does not inherit the Gateway's secrets
};

let onText = (text) => console.log("update:", text);

const serve = startServe("acp-leash", ["--idle-timeout", "600", "--max-sessions", "8"], {
  sessionUpdate({ update }) {
    if (update.sessionUpdate === "agent_message_chunk") onText(update.content.text);
  },
  sessionEvent({ sessionKey, event, reason }) {
    if (event !== "busy" && event !== "idle") console.log("event:", event, sessionKey, reason ?? "");
  },
  // A real Gateway prompts its user here. This policy allows the parent and rejects the child.
  requestPermission({ sessionKey, options }) {
    const optionKind = sessionKey === PARENT_KEY ? "allow_once" : "reject_once";
    const optionId = options.find(({ kind }) => kind === optionKind)?.optionId;
    return { outcome: optionId ? { outcome: "selected", optionId } : { outcome: "cancelled" } };
  },
});

async function shutDown() {
  console.log("serve exited with", await serve.stop());
  process.exit();
}
process.once("SIGINT", shutDown).once("SIGTERM", shutDown);

const runTurn = (text) => serve.call("runTurn", { sessionKey: PARENT_KEY, text });

// After a restart, the same call resumes the conversation.
const handle = await serve.call("ensureSession", { sessionKey: PARENT_KEY, ...AGENT_PARAMS });
console.log("resumed:", handle.resumed);
for (const prompt of ["stream 3", "ask", "daemons", "pid"]) {
  console.log(`${prompt}:`, (await runTurn(prompt)).text);
}

// The parent owns the child, so it may prompt it and read its history. Unrelated sessions may not.
await serve.call("ensureSession", { sessionKey: CHILD_KEY, spawnedBy: PARENT_KEY, ...AGENT_PARAMS });
const promptChild = (requesterSessionKey) =>
  serve.call("sessions.send", { sessionKey: CHILD_KEY, requesterSessionKey, text: "ask" });
console.log("child:", (await promptChild(PARENT_KEY)).text);
console.log("unrelated:", await promptChild("agent:other:main").catch((error) => error.data.kind));

// The prompt "hold" streams one chunk, then blocks until the turn is cancelled.
const blockedTurn = runTurn("hold");
await new Promise((resolve) => (onText = resolve));
console.log("in mid-turn under serve", serve.pid);
if (!process.argv.includes("--stay")) {
  const { outcome } = await serve.call("cancelTurn", { sessionKey: PARENT_KEY });
  console.log("cancel:", outcome, (await blockedTurn).stopReason);
  console.log("pid:", (await runTurn("pid")).text);
  const closed = await serve.call("closeSession", { sessionKey: PARENT_KEY, cascade: true });
  console.log("close:", closed.state, "with", closed.children.length, "child");
  await shutDown();
}
