// One turn: translates the Gateway's input into ACP, and ACP's updates into the Gateway's events.
/** @import { AcpRuntimeEvent, AcpRuntimeTurnInput } from "openclaw/plugin-sdk/acp-runtime-backend" */
import { hash } from "node:crypto";
import { EventEmitter, on } from "node:events";

import { describeError } from "./errors.js";

/** @typedef {(method: string, params: object, signal?: AbortSignal) => Promise<any>} Call */

export class Turn {
  #emitter = new EventEmitter();
  #abortController = new AbortController();
  /** @type {Map<string, object>} An update repeats only what has changed; an event has all. */
  #toolCalls = new Map();
  /** @type {string | undefined} */
  #failure;

  /** @param {AcpRuntimeTurnInput} input */
  constructor(input) {
    this.input = input;
  }

  /**
   * Cancels the turn if the caller stops iterating.
   * @param {Call} call Calls serve for this turn's session.
   * @returns {AsyncIterable<AcpRuntimeEvent>}
   */
  async *run(call) {
    const events = on(this.#emitter, "event", { close: ["end"] });
    const lastEvent = this.#sendPrompt(call).finally(() => this.#emitter.emit("end"));
    try {
      for await (const [event] of events) yield event;
      yield this.#failure ? { type: "error", message: this.#failure } : await lastEvent;
    } finally {
      this.#abortController.abort();
      await lastEvent;
    }
  }

  /** @param {string} message */
  fail(message) {
    this.#failure ??= message;
    this.#abortController.abort();
  }

  /** @param {AcpRuntimeEvent | undefined} event */
  emitEvent(event) {
    if (event) this.#emitter.emit("event", event);
  }

  /**
   * Returns undefined for an update that is malformed, or has nothing to show.
   * @param {any} update
   * @returns {AcpRuntimeEvent | undefined}
   */
  translateUpdate(update) {
    const tag = update.sessionUpdate;
    switch (tag) {
      case "agent_message_chunk":
      case "agent_thought_chunk": {
        const text = update.content?.text ?? update.content?.uri;
        const stream = tag === "agent_message_chunk" ? "output" : "thought";
        return typeof text === "string" ? { type: "text_delta", tag, stream, text } : undefined;
      }
      case "tool_call":
      case "tool_call_update": {
        const fields = ["toolCallId", "title", "kind", "status"]
          .filter((name) => typeof update[name] === "string")
          .map((name) => [name, update[name]]);
        const call = { ...this.#toolCalls.get(update.toolCallId), ...Object.fromEntries(fields) };
        this.#toolCalls.set(update.toolCallId, call);
        return { type: "tool_call", tag, text: call.title ?? "tool call", ...call };
      }
      case "usage_update": {
        const { used, size } = update;
        if (![used, size].every(Number.isFinite)) return;
        return { type: "status", tag, text: `usage updated: ${used}/${size}`, used, size };
      }
      case "current_mode_update":
        return { type: "status", tag, text: `mode updated: ${update.currentModeId}` };
      case "plan": {
        /** @type {any[]} */
        const entries = Array.isArray(update.entries) ? update.entries : [];
        const lines = entries.map((entry) => `${entry?.status}: ${entry?.content}`);
        return { type: "status", tag, text: ["plan updated", ...lines].join("\n") };
      }
    }
  }

  /** @type {(call: Call) => Promise<AcpRuntimeEvent>} */
  async #sendPrompt(call) {
    const { text, attachments = [], signal: inputSignal } = this.input;
    const ownSignal = this.#abortController.signal;
    const signal = inputSignal ? AbortSignal.any([inputSignal, ownSignal]) : ownSignal;
    const prompt = [...(text ? [{ type: "text", text }] : []), ...attachments.map(toContentBlock)];
    try {
      const { stopReason } = await call("runTurn", { prompt }, signal);
      return { type: "done", stopReason };
    } catch (error) {
      if (!signal.aborted) return { type: "error", message: describeError(error) };
      // This returns once the agent has stopped, so its last updates cannot join the next turn.
      await call("cancelTurn", {}).catch(() => {});
      return { type: "done", stopReason: "cancelled" };
    }
  }
}

/** @param {{mediaType: string, data: string}} attachment */
function toContentBlock({ mediaType: mimeType, data }) {
  const type = mimeType.split("/")[0];
  if (type === "image" || type === "audio") return { type, mimeType, data };
  const uri = `attachment:${hash("sha256", data)}`;
  return { type: "resource", resource: { uri, mimeType, blob: data } };
}
