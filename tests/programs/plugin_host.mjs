// Hosts the OpenClaw plugin's runtime without a Gateway, as a JSON-RPC server on stdio.
// Usage: node plugin_host.mjs PLUGIN_DIRECTORY CONFIG_JSON CONTEXT_JSON
// Each method is the runtime's. `runTurn` sends each event as a notification, and returns them all.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [directory, config, context] = process.argv.slice(2);
const { LeashRuntime } = await import(pathToFileURL(`${directory}/runtime.js`));
const { properties } = JSON.parse(readFileSync(`${directory}/openclaw.plugin.json`)).configSchema;
const defaults = Object.entries(properties).map(([name, schema]) => [name, schema.default]);
const sendMessage = (message) => console.log(JSON.stringify(message));
const runtime = new LeashRuntime(
  { ...Object.fromEntries(defaults), ...JSON.parse(config) },
  {
    ...JSON.parse(context),
    logger: { warn: (text) => sendMessage({ method: "warn", params: text }) },
  },
);
let turnController;

const methods = {
  async runTurn(input) {
    const { signal } = (turnController = new AbortController());
    if (input.isAborted) turnController.abort();
    const onElicitation = async ({ message }) => ({ action: "accept", content: { message } });
    const events = [];
    for await (const event of runtime.runTurn({ ...input, signal, onElicitation })) {
      sendMessage({ method: "event", params: event });
      events.push(event);
      if (input.readsOneEvent) break;
    }
    return events;
  },
  abortTurn: async () => turnController.abort(),
};

for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  (methods[method] ?? runtime[method]).call(runtime, params).then(
    (result = null) => sendMessage({ id, result }),
    ({ code = null, message }) => sendMessage({ id, error: { code, message } }),
  );
}
await runtime.stop();
