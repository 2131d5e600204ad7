// The least that a Node wrapper can do: spawn and wait.
const [command, ...args] = process.argv.slice(2);
require("node:child_process")
  .spawn(command, args, { stdio: "inherit" })
  .on("exit", (code) => process.exit(code ?? 1));
