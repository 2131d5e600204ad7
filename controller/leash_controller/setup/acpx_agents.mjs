// Prints, as JSON, what the acpx whose executable is argv[2] runs for its built-in agents.
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const modulePath = createRequire(process.argv[2]).resolve("acpx/agent-registry");
const acpx = await import(pathToFileURL(modulePath));
const registry = acpx.createAgentRegistry();
const defaults = {}; // by name, for the agents that are installed or that acpx downloads
const substitutes = {}; // by command: acpx prefers an installed copy, whatever its version

for (const [name, argv] of Object.entries(acpx.AGENT_ARGV_REGISTRY)) {
  const launch = registry.inspect(name)?.launch;
  const spec = acpx.BUILT_IN_AGENT_PACKAGES[name];
  if (spec || launch?.kind === "installed") defaults[name] = argv;
  const preferred = acpx.resolvePreferredInstalledAgentCommand?.(
    { command: argv[0], args: argv.slice(1) },
    (program) => launch?.kind === "installed" && program,
  );
  if (preferred) substitutes[argv.join(" ")] = [preferred.command, ...preferred.args];
  for (const command of spec ? [argv.join(" "), ...(spec.legacyFallbackCommands ?? [])] : []) {
    const installed = acpx.resolveInstalledBuiltInAgentLaunch(command);
    substitutes[command] = installed ? ["node", ...installed.args] : argv;
  }
}
console.log(JSON.stringify({ defaults, substitutes }));
