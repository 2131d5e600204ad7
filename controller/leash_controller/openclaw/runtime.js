// OpenClaw's `AcpRuntime`, as calls to `acp-leash serve`.
//
// The Gateway stores each session's ACP id and settings, and passes them again after a close or a
// restart. So the controller keeps its own copy only while the session is open.
/**
 * @import { AcpRuntime, AcpRuntimeTurnInput } from "openclaw/plugin-sdk/acp-runtime-backend"
 * @import { OpenClawPluginServiceContext } from "openclaw/plugin-sdk/plugin-entry"
 * @import { Config } from "./config.js"
 */
import { hash, randomUUID } from "node:crypto";
import { resolve } from "node:path";

import * as config from "./config.js";
import * as errors from "./errors.js";
import { resolveModel } from "./models.js";
import { createMethodNotFoundError, startServe } from "./serve-client.js";
import { Turn } from "./turn.js";

export const BACKEND_ID = "acp-leash";

/**
 * @template {keyof AcpRuntime} Name
 * @typedef {Extract<AcpRuntime[Name], Function>} Method
 */

/**
 * @typedef {object} Session The result of `ensureSession`, kept current.
 * @property {string} acpSessionId
 * @property {{name: string, version?: string} | null} agentInfo
 * @property {any[]} configOptions
 */

/** @implements {AcpRuntime} */
export class LeashRuntime {
  /** @readonly */
  ownerAwareSessions = /** @type {const} */ (1);
  #config;
  #context;
  /** @type {ReturnType<typeof startServe> | undefined} */
  #serve;
  #isStopped = false;
  /** @type {Map<string, Session>} The open sessions, by the controller's key. */
  #sessions = new Map();
  /** @type {Map<string, Turn>} The Gateway runs one at a time for each key. */
  #turns = new Map();

  /**
   * @param {Config} pluginConfig
   * @param {OpenClawPluginServiceContext} context
   */
  constructor(pluginConfig, context) {
    this.#config = pluginConfig;
    this.#context = context;
    config.createDirectories(context);
    this.#getServe(); // it reaps what an earlier Gateway left
  }

  async stop() {
    this.#isStopped = true;
    await this.#serve?.stop();
  }

  /** @type {Method<"ensureSession">} */
  async ensureSession(input) {
    const { sessionKey, agentId, model } = input;
    const cwd = resolve(this.#context.workspaceDir ?? "", input.cwd ?? this.#config.cwd ?? "");
    const key = getControllerKey(input);
    const isStored = Boolean(input.persistedHandle && input.resumeSessionId);
    const session = await this.#openSession(key, { ...input, cwd }).catch((error) => {
      throw errors.translateEnsureError(error, isStored);
    });
    this.#sessions.set(key, session);
    const ids = { runtimeSessionName: key, backendSessionId: session.acpSessionId };
    const handle = { sessionKey, agentId, backend: BACKEND_ID, cwd, ...ids };
    try {
      if (model) await this.#setModel(key, model, input.modelExplicit);
    } catch (/** @type {any} */ error) {
      if (error.code === errors.UNSUPPORTED_CONTROL && !input.modelExplicit) {
        return { ...handle, appliedModel: { kind: "dropped" } };
      }
      await this.#closeSession(key, `model ${model} could not be set`);
      throw errors.translateEnsureError(error, isStored);
    }
    return handle;
  }

  /** @param {AcpRuntimeTurnInput} input */
  async *runTurn(input) {
    const sessionKey = getControllerKey(input.handle);
    const turn = new Turn(input);
    this.#turns.set(sessionKey, turn);
    try {
      yield* turn.run((method, params, signal) =>
        this.#call(method, { sessionKey, ...params }, signal),
      );
    } finally {
      if (this.#turns.get(sessionKey) === turn) this.#turns.delete(sessionKey);
    }
  }

  /** @type {Method<"cancel">} */
  async cancel({ handle }) {
    await this.#call("cancelTurn", { sessionKey: getControllerKey(handle) });
  }

  /** @type {Method<"close">} */
  async close({ handle, reason }) {
    await this.#closeSession(getControllerKey(handle), reason);
  }

  /** @type {Method<"prepareFreshSession">} */
  async prepareFreshSession(input) {
    await this.#closeSession(getControllerKey(input), "the session was reset");
  }

  /** @type {Method<"setMode">} */
  async setMode({ handle, mode }) {
    await this.#applySetting("setMode", getControllerKey(handle), { modeId: mode });
  }

  /** @type {Method<"setConfigOption">} */
  async setConfigOption({ handle, key: configId, value }) {
    const key = getControllerKey(handle);
    await (configId === "model"
      ? this.#setModel(key, value, true)
      : this.#setOption(key, configId, value));
    return { configOptions: this.#getSession(key).configOptions };
  }

  /**
   * Never wakes a session. The Gateway ensures one again if its status is "dead".
   * @type {Method<"getStatus">}
   */
  async getStatus({ handle }) {
    const sessionKey = getControllerKey(handle);
    const session = this.#sessions.get(sessionKey);
    if (!session) return { summary: "status=dead" };
    // The `closed` event follows the teardown, but this shows an adapter's exit at once.
    const params = { sessionKey, requesterSessionKey: sessionKey };
    const { turn, leaseId, holds } = await this.#call("sessions.status", params).catch((error) => {
      if (error.data?.kind !== "not_found") throw error;
      return { turn: "open" }; // a bare or incognito key is visible to nobody
    });
    const configOptions = session.configOptions.map(({ id, currentValue }) => ({
      id,
      currentValue,
    }));
    return {
      summary: `status=${turn ?? "dead"}`,
      backendSessionId: session.acpSessionId,
      details: { leaseId, holds, configOptions },
    };
  }

  /**
   * Starts the default agent, as far as a new session.
   * @type {Method<"doctor">}
   */
  async doctor() {
    const { acp } = this.#context.config;
    const agent = acp?.defaultAgent ?? acp?.allowedAgents?.find((id) => id !== "*") ?? "claude";
    const sessionKey = `agent:${agent}:doctor:${randomUUID()}`;
    const details = [
      `to list its processes: acp-leash ps --state-dir ${config.getStateDirectory(this.#context)}`,
    ];
    try {
      const handle = await this.ensureSession({ sessionKey, agent, mode: "oneshot" });
      const { name = agent, version = "" } = this.#getSession(sessionKey).agentInfo ?? {};
      await this.close({ handle, reason: "the probe is complete" });
      return { ok: true, message: `agent ${agent} starts: ${name} ${version}`, details };
    } catch (/** @type {any} */ { code, message }) {
      return { ok: false, code, message: `agent ${agent} does not start: ${message}`, details };
    }
  }

  /**
   * @param {string} sessionKey
   * @param {Parameters<Method<"ensureSession">>[0]} input
   * @returns {Promise<any>}
   */
  async #openSession(sessionKey, input) {
    const { agent, agentId = agent, cwd, resumeSessionId } = input;
    const clientCapabilities = { elicitation: { form: {}, url: {} } };
    const launchParams = config.buildLaunchParams(this.#config, this.#context, input);
    const params = {
      sessionKey,
      agentId,
      cwd,
      resumeSessionId,
      clientCapabilities,
      ...launchParams,
    };
    // After a crash, the controller still has settings that the Gateway may have reset since,
    // and may have the conversation under a key that the Gateway no longer uses.
    if (resumeSessionId && !this.#sessions.has(sessionKey)) {
      await this.#closeSession(sessionKey, "the Gateway resumes it");
    }
    return this.#call("ensureSession", params).catch(async (error) => {
      const otherKey = error.data?.kind === "conflict" && error.data.sessionKey;
      if (!otherKey || this.#sessions.has(otherKey)) throw error;
      await this.#closeSession(otherKey, `${sessionKey} resumes its conversation`);
      return this.#call("ensureSession", params);
    });
  }

  /** @type {(sessionKey: string, reason: string) => Promise<unknown>} */
  #closeSession(sessionKey, reason) {
    return this.#call("closeSession", {
      sessionKey,
      reason,
      discardPersistentState: true,
      keepAgentCopy: true,
    });
  }

  /**
   * Claude accepts any model id, so a default that is meant for another provider is refused here.
   * @type {(key: string, reference: string, isExplicit?: boolean) => Promise<void>}
   */
  async #setModel(key, reference, isExplicit) {
    const session = this.#getSession(key);
    /** @param {string} category */
    const findOption = (category) =>
      session.configOptions.find((each) => each.category === category);
    const option = findOption("model");
    const { model, effort, isForeign } = resolveModel(
      reference,
      option,
      session.agentInfo?.name ?? "",
    );
    if (isForeign && !isExplicit) {
      throw errors.createGatewayError(errors.UNSUPPORTED_CONTROL, `unknown model ${reference}`);
    }
    await this.#setOption(key, option?.id ?? "model", model);
    if (effort) await this.#setOption(key, findOption("thought_level")?.id ?? "thinking", effort);
  }

  /** @type {(key: string, configId: string, text: string) => Promise<void>} */
  #setOption(key, configId, text) {
    const option = this.#getSession(key).configOptions.find(({ id }) => id === configId);
    const isBoolean = option?.type === "boolean" && ["true", "false"].includes(text);
    return this.#applySetting("setConfigOption", key, {
      configId,
      value: isBoolean ? text === "true" : text,
    });
  }

  /** @type {(method: string, sessionKey: string, params: object) => Promise<void>} */
  async #applySetting(method, sessionKey, params) {
    const { configOptions } = await this.#call(method, { sessionKey, ...params }).catch((error) => {
      throw errors.translateSettingError(error, Object.values(params).join("="));
    });
    this.#getSession(sessionKey).configOptions = configOptions;
  }

  /** @param {string} key */
  #getSession(key) {
    const session = this.#sessions.get(key);
    if (!session) throw new Error(`session ${key} has closed`);
    return session;
  }

  /** @type {(method: string, params: object, signal?: AbortSignal) => Promise<any>} */
  async #call(method, params, signal) {
    if (this.#isStopped) {
      throw errors.createGatewayError("ACP_BACKEND_UNAVAILABLE", "the plugin has stopped");
    }
    return this.#getServe().call(method, params, signal);
  }

  /** Starts serve on demand, so one that keeps dying restarts only once for each call. */
  #getServe() {
    if (this.#serve) return this.#serve;
    /** @param {string} line */
    const logWarning = (line) => this.#context.logger.warn(`${BACKEND_ID}: ${line}`);
    const handlers = {
      sessionUpdate: this.#handleUpdate.bind(this),
      sessionEvent: this.#handleEvent.bind(this),
      requestPermission: this.#handlePermission.bind(this),
      clientRequest: this.#handleClientRequest.bind(this),
    };
    const flags = config.buildServeFlags(this.#config, this.#context);
    this.#serve = startServe(this.#config.executable, flags, handlers, logWarning);
    this.#serve.exited.then(({ message }) => {
      this.#serve = undefined;
      this.#sessions.clear();
      if (!this.#isStopped) logWarning(`${message}; the next call starts it again`);
    });
    return this.#serve;
  }

  /** @param {any} params */
  #handleUpdate({ sessionKey, update }) {
    const turn = this.#turns.get(sessionKey);
    turn?.emitEvent(turn.translateUpdate(update));
  }

  /** @param {any} params */
  #handleEvent({ sessionKey, event, acpSessionId, message }) {
    const session = this.#sessions.get(sessionKey);
    if (event === "started" && session) session.acpSessionId = acpSessionId;
    if (event === "closed") this.#sessions.delete(sessionKey);
    if (event === "limit")
      this.#turns.get(sessionKey)?.emitEvent({ type: "status", text: message });
  }

  /** @param {{sessionKey: string, toolCall?: any, options: any[]}} params */
  #handlePermission({ sessionKey, toolCall, options }) {
    const decision = config.decidePermission(this.#config, toolCall?.kind);
    if (decision === "fail") {
      const cause = `permission denied for a tool call of kind ${toolCall?.kind ?? "other"}`;
      this.#turns.get(sessionKey)?.fail(`${cause}; see permissionMode in ${config.CONFIG_PATH}`);
    }
    const verb = decision === "allow" ? "allow" : "reject";
    const option =
      options.find(({ kind }) => kind === `${verb}_once`) ??
      options.find(({ kind }) => kind === `${verb}_always`);
    const { optionId } = option ?? {};
    return { outcome: option ? { outcome: "selected", optionId } : { outcome: "cancelled" } };
  }

  /** @type {(params: any, signal: AbortSignal) => unknown} */
  #handleClientRequest({ sessionKey, method, params }, signal) {
    if (method !== "elicitation/create") throw createMethodNotFoundError(method);
    const { onElicitation } = this.#turns.get(sessionKey)?.input ?? {};
    return onElicitation?.(params, { requestId: randomUUID(), signal }) ?? { action: "cancel" };
  }
}

/**
 * Returns the name that OpenClaw's acpx plugin gives the session, so that serve finds its record.
 * A key without an `agent:` prefix is unique only together with its owner.
 * @param {{sessionKey: string, agentId?: string}} target
 */
function getControllerKey({ sessionKey, agentId }) {
  const key = sessionKey.trim().toLowerCase();
  if (/^agent:[^:]+:./.test(key)) return key;
  return `openclaw-owner-v1-${hash("sha256", JSON.stringify([agentId, key]))}`;
}
