// Translates the plugin's configuration into serve's flags, params and permission answers.
/** @import { OpenClawPluginServiceContext } from "openclaw/plugin-sdk/plugin-entry" */
import { existsSync, mkdirSync, realpathSync, symlinkSync } from "node:fs";
import { join, resolve } from "node:path";

/**
 * @typedef {{command: string, args?: string[], env?: Record<string, string>}} Command
 * @typedef {object} Config The Gateway validates it by openclaw.plugin.json, and adds the defaults.
 * @property {string} executable
 * @property {"approve-all" | "approve-reads" | "deny-all"} permissionMode
 * @property {"deny" | "fail"} nonInteractivePermissions
 * @property {string} [cwd]
 * @property {number} timeoutSeconds
 * @property {number} idleTimeoutSeconds
 * @property {number} [maxSessions]
 * @property {string | number} [maxMemory]
 * @property {number} [maxProcesses]
 * @property {number} [maxCpus]
 * @property {string[]} spare
 * @property {Record<string, Command>} [agents]
 * @property {Record<string, Command>} [mcpServers]
 */

export const CONFIG_PATH = "plugins.entries.acp-leash.config";
/** @type {Record<string, Command>} */
const DEFAULT_AGENTS = {
  claude: { command: "npx", args: ["-y", "@agentclientprotocol/claude-agent-acp@0.119.2"] },
  codex: { command: "npx", args: ["-y", "@agentclientprotocol/codex-acp@2.18.0"] },
};

/**
 * Each Gateway has a state directory of its own, and so can reach no other's processes.
 * @param {OpenClawPluginServiceContext} context
 */
export function getStateDirectory(context) {
  return join(context.stateDir, "acp-leash");
}

/** @param {OpenClawPluginServiceContext} context */
export function createDirectories(context) {
  // A new Gateway creates its workspace only at the first message that is not a command.
  if (context.workspaceDir) mkdirSync(context.workspaceDir, { recursive: true });
  // The acpx plugin keeps Codex's login and conversations in a home of its own. Whether to use it
  // is decided once, since a later change of home would lose the conversations.
  const acpxCodexHome = join(context.stateDir, "acpx", "codex-home");
  const isFirstStart = mkdirSync(getStateDirectory(context), { recursive: true, mode: 0o700 });
  if (isFirstStart && existsSync(acpxCodexHome)) {
    symlinkSync(acpxCodexHome, join(getStateDirectory(context), "codex-home"), "junction");
  }
}

/**
 * @param {Config} config
 * @param {OpenClawPluginServiceContext} context
 */
export function buildServeFlags(config, context) {
  const acpxDirectory = context.config.plugins?.entries?.acpx?.config?.stateDir;
  const acpxSessions = resolve(
    `${acpxDirectory ?? join(context.workspaceDir ?? "", "state")}/sessions`,
  );
  const flags = [
    ["--state-dir", getStateDirectory(context)],
    ["--log-level", "warning"],
    ["--acpx-sessions", existsSync(acpxSessions) && acpxSessions],
    ["--handshake-timeout", config.timeoutSeconds],
    ["--idle-timeout", config.idleTimeoutSeconds],
    ["--max-sessions", config.maxSessions],
    ...config.spare.map((name) => ["--spare", name]),
  ];
  return flags.filter(([, value]) => value).map(([flag, value]) => `${flag}=${value}`);
}

/**
 * Returns the params of `ensureSession` that depend on the configuration.
 * @param {Config} config
 * @param {OpenClawPluginServiceContext} context
 * @param {{agent: string, env?: Record<string, string>}} input
 */
export function buildLaunchParams(config, context, { agent, env }) {
  const entry = new Map(Object.entries({ ...DEFAULT_AGENTS, ...config.agents })).get(agent);
  if (!entry) {
    throw new Error(`agent "${agent}" has no command in ${CONFIG_PATH}.agents`);
  }
  const codexHome = join(getStateDirectory(context), "codex-home");
  const usesAcpxHome = agent === "codex" && existsSync(codexHome);
  const acpxEnv = usesAcpxHome ? { CODEX_HOME: realpathSync(codexHome) } : {};
  const { maxMemory, maxProcesses, maxCpus, mcpServers = {} } = config;
  return {
    command: [entry.command, ...(entry.args ?? [])],
    env: { ...acpxEnv, ...entry.env, ...env },
    mcpServers: Object.entries(mcpServers).map(([name, { command, args = [], env = {} }]) => ({
      name,
      command,
      args,
      env: Object.entries(env).map(([name, value]) => ({ name, value })),
    })),
    maxMemory,
    maxProcesses,
    maxCpus,
  };
}

/**
 * @param {Config} config
 * @param {string | undefined} toolKind
 */
export function decidePermission({ permissionMode, nonInteractivePermissions }, toolKind) {
  if (permissionMode === "deny-all") return "deny";
  if (permissionMode === "approve-all" || toolKind === "read" || toolKind === "search")
    return "allow";
  return nonInteractivePermissions;
}
