// Translates OpenClaw's model references, `PROVIDER/MODEL[/EFFORT]`, into an agent's option values.

/** @type {Record<string, string | undefined>} By `agentInfo.name`. */
const PROVIDERS = {
  "@agentclientprotocol/claude-agent-acp": "anthropic",
  "@agentclientprotocol/codex-acp": "openai",
};

/**
 * `isForeign` is true if the reference names a provider, and nothing ties that to the agent.
 * @param {string} reference
 * @param {{options?: any[]} | undefined} option The agent's model option.
 * @param {string} agentName
 * @returns {{model: string, effort?: string, isForeign?: boolean}}
 */
export function resolveModel(reference, option, agentName) {
  const choices = (option?.options ?? []).flatMap((choice) => choice.options ?? choice);
  const [provider, ...rest] = reference.split("/");
  const model = [reference, rest.join("/")].find((id) => choices.some(({ value }) => value === id));
  if (model || !rest.length) return { model: model ?? reference };
  if (provider === PROVIDERS[agentName]) return { model: rest[0], effort: rest[1] };
  return { model: reference, isForeign: true };
}
