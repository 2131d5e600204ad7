// Times acpx's embedded runtime, `acp-leash serve` and the OpenClaw plugin in turn.
// Usage: controllers.mjs RUNTIME_JS ACP_LEASH SCRATCH_DIRECTORY ROUND_COUNT AGENT_COMMAND...
// Prints JSON: the samples in milliseconds, by controller and then by step.
import { LeashRuntime } from "../../controller/leash_controller/openclaw/runtime.js";
import { startServe } from "../../controller/leash_controller/openclaw/serve-client.js";

const CHUNK_COUNT = 5000;
const [runtimePath, leashPath, scratchDirectory, roundCount, ...agentCommand] =
  process.argv.slice(2);
const acpx = await import(runtimePath);

// Each controller has the same three methods. `runTurn` returns the number of text chunks.
function adaptRuntime(runtime) {
  return {
    ensureSession: (sessionKey) =>
      runtime.ensureSession({ sessionKey, agent: "a", mode: "persistent" }),
    async runTurn(handle, text) {
      let chunkCount = 0;
      const events = runtime.runTurn({ handle, text, mode: "prompt", requestId: text });
      for await (const event of events) {
        if (event.type === "error") throw new Error(event.message);
        if (event.type === "text_delta") chunkCount++;
      }
      return chunkCount;
    },
    closeSession: (handle) => runtime.close({ handle, reason: "bench" }),
  };
}

function createAcpxRuntime() {
  return acpx.createAcpRuntime({
    cwd: scratchDirectory,
    sessionStore: acpx.createFileSessionStore({ stateDir: `${scratchDirectory}/acpx` }),
    agentRegistry: acpx.createAgentRegistry({ overrides: { a: agentCommand } }),
    permissionMode: "deny-all",
  });
}

async function startPluginRuntime() {
  const [command, ...args] = agentCommand;
  const config = { executable: leashPath, spare: [], agents: { a: { command, args } } };
  const directories = { stateDir: scratchDirectory, workspaceDir: scratchDirectory };
  const runtime = new LeashRuntime(config, { ...directories, config: {}, logger: console });
  await runtime.prepareFreshSession({ sessionKey: "agent:a:main" }); // waits for serve's start
  return runtime;
}

async function startServeController() {
  let chunkCount;
  const flags = ["--state-dir", `${scratchDirectory}/leash`];
  const { call } = startServe(leashPath, flags, { sessionUpdate: () => chunkCount++ }, () => {});
  await call("reapStartupOrphans");
  return {
    ensureSession: (sessionKey) =>
      call("ensureSession", { sessionKey, agentId: "a", command: agentCommand }),
    async runTurn({ sessionKey }, text) {
      chunkCount = 0;
      await call("runTurn", { sessionKey, text });
      return chunkCount;
    },
    closeSession: ({ sessionKey }) => call("closeSession", { sessionKey }),
  };
}

const controllers = {
  acpx: adaptRuntime(createAcpxRuntime()),
  serve: await startServeController(),
  plugin: adaptRuntime(await startPluginRuntime()),
};
const samplesMs = { acpx: {}, serve: {}, plugin: {} };
for (let round = 0; round < roundCount; round++) {
  for (const [name, { ensureSession, runTurn, closeSession }] of Object.entries(controllers)) {
    async function measureStep(step, operation) {
      const startMs = performance.now();
      const result = await operation();
      (samplesMs[name][step] ??= []).push(performance.now() - startMs);
      return result;
    }
    const sessionKey = `agent:a:acp:${round}`;
    const handle = await measureStep("Ensure, new session", () => ensureSession(sessionKey));
    await measureStep("Empty turn", () => runTurn(handle, "stream 0"));
    const chunkCount = await measureStep(`Turn of ${CHUNK_COUNT.toLocaleString("en")} chunks`, () =>
      runTurn(handle, `stream ${CHUNK_COUNT}`),
    );
    if (chunkCount !== CHUNK_COUNT) {
      throw new Error(`${name} delivered ${chunkCount} chunks; expected ${CHUNK_COUNT}`);
    }
    await measureStep("Close", () => closeSession(handle));
  }
}
process.stdout.write(JSON.stringify(samplesMs), () => process.exit(0));
