// Runs one turn on acpx's embedded runtime, prints the reply, and stays until the end of stdin.
// Usage: node embedded_acpx.mjs ACPX_RUNTIME_URL OPTIONS_MODULE_URL STATE_DIRECTORY KEY PROMPT AGENT...
import { text } from "node:stream/consumers";

const [runtimeUrl, optionsUrl, stateDir, sessionKey, prompt, ...command] = process.argv.slice(2);
const acpx = await import(runtimeUrl);
const runtime = acpx.createAcpRuntime({
  cwd: process.cwd(),
  sessionStore: acpx.createFileSessionStore({ stateDir }),
  agentRegistry: acpx.createAgentRegistry({ overrides: { agent: command } }),
  permissionMode: "approve-all",
  ...(await import(optionsUrl)),
});
const handle = await runtime.ensureSession({ sessionKey, agent: "agent", mode: "persistent" });
let reply = "";
for await (const event of runtime.runTurn({
  handle,
  text: prompt,
  mode: "prompt",
  requestId: "1",
})) {
  if (event.type === "text_delta") reply += event.text;
}
console.log(JSON.stringify(reply));
await text(process.stdin);
await runtime.close({ handle, reason: "end of stdin" });
