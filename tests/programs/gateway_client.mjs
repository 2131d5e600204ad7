// Relays chat between JSON lines on stdio and OpenClaw's Gateway, using OpenClaw's client library.
// Usage: node gateway_client.mjs INSTALL_DIRECTORY URL TOKEN
// Each stdin line holds the params of one `chat.send`; each stdout line is a `chat` event's payload.
import { createRequire } from "node:module";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const [installDirectory, url, token] = process.argv.slice(2);
const require = createRequire(join(installDirectory, "package.json"));
const sdkPath = require.resolve("openclaw/plugin-sdk/gateway-runtime");
const { GatewayClient } = await import(pathToFileURL(sdkPath));

const connection = Promise.withResolvers();
const client = new GatewayClient({
  url,
  token,
  role: "operator",
  scopes: ["operator.admin"],
  onHelloOk: connection.resolve,
  onConnectError: (error) => console.error(`cannot connect to ${url}: ${error.message}`),
  onEvent: ({ event, payload }) => event === "chat" && console.log(JSON.stringify(payload)),
});
client.start();
await connection.promise;

for await (const line of createInterface({ input: process.stdin })) {
  await client.request("chat.send", JSON.parse(line), { timeoutMs: null });
}
client.stop();
