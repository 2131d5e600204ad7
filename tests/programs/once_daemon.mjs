// Usage: once_daemon.mjs OUTPUT_PATH
// Prints a line once its handler is installed. Writes OUTPUT_PATH 2 s after the first SIGTERM;
// a second SIGTERM terminates it.
import { writeFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";

const timer = setInterval(() => {}, 60_000);
process.once("SIGTERM", async () => {
  await setTimeout(2000);
  writeFileSync(process.argv[2], "saved");
  clearInterval(timer);
});
console.log("ready");
