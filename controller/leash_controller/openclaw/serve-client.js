// A JSON-RPC client for `acp-leash serve`, with no dependencies. You may copy it into your Gateway.
import { spawn } from "node:child_process";
import { addAbortListener, once } from "node:events";
import { setImmediate } from "node:timers/promises";

const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;
const METHOD_NOT_FOUND = -32601;
const INTERNAL_ERROR = -32603;

/**
 * Spawns `executable serve` with the arguments in `flags`.
 * @param {string} executable
 * @param {string[]} flags
 * @param {Record<string, (params: any, signal: AbortSignal) => unknown>} handlers One for each
 *   method that serve sends. `signal` is aborted when serve cancels that request.
 * @param {(line: string) => void} onLog Receives each line of serve's stderr.
 */
export function startServe(executable, flags, handlers, onLog = console.error) {
  const serve = spawn(executable, ["serve", ...flags], { windowsHide: true });
  serve.on("error", () => {}); // after EMFILE it has no streams, and this function throws first
  /** @type {Map<number, PromiseWithResolvers<any>>} */
  const pendingCalls = new Map();
  /** @type {Map<unknown, AbortController>} */
  const pendingRequests = new Map();
  const noSignal = new AbortController().signal;
  let lastId = 0;
  let lastLogLine = "";
  /** @type {Error | undefined} */
  let exitError;

  /**
   * Throws if `message` is oversized: serve would refuse it without reading its id.
   * @param {object} message
   */
  function sendMessage(message) {
    const line = Buffer.from(JSON.stringify({ jsonrpc: "2.0", ...message }) + "\n");
    if (line.length > MAX_MESSAGE_BYTES) {
      throw new Error(`the message has ${line.length} bytes; the limit is ${MAX_MESSAGE_BYTES}`);
    }
    serve.stdin.write(line);
  }

  /**
   * Always sends a response, because the agent blocks until it gets one.
   * @param {{id: unknown, method: string, params: unknown}} request
   */
  async function handleRequest({ id, method, params }) {
    const controller = new AbortController();
    pendingRequests.set(id, controller);
    try {
      if (!handlers[method]) throw createMethodNotFoundError(method);
      sendMessage({ id, result: (await handlers[method](params, controller.signal)) ?? null });
    } catch (/** @type {any} */ error) {
      const code = Number.isInteger(error?.code) ? error.code : INTERNAL_ERROR;
      sendMessage({ id, error: { code, message: String(error?.message) } });
    } finally {
      pendingRequests.delete(id);
    }
  }

  /** @type {(method: string, params: unknown) => Promise<void>} */
  async function handleNotification(method, params) {
    try {
      await handlers[method]?.(params, noSignal);
    } catch (/** @type {any} */ error) {
      if (error?.code !== METHOD_NOT_FOUND) onLog(`the handler of ${method} failed: ${error}`);
    }
  }

  async function readMessages() {
    for await (const line of readLines(serve.stdout)) {
      const { id, method, params, result, error } = JSON.parse(line);
      if (method === "$/cancel_request") pendingRequests.get(params.requestId)?.abort();
      else if (method && id !== undefined) handleRequest({ id, method, params });
      else if (method) handleNotification(method, params);
      else {
        const call = pendingCalls.get(id);
        pendingCalls.delete(id);
        if (error) call?.reject(Object.assign(new Error(error.message), error));
        else call?.resolve(result);
        await setImmediate(); // the caller sees this response before any later message
      }
    }
  }

  async function readLog() {
    for await (const line of readLines(serve.stderr)) onLog((lastLogLine = line));
  }

  async function waitForExit() {
    try {
      const [[status, signal]] = await Promise.all([
        once(serve, "exit"),
        readMessages(),
        readLog(),
      ]);
      const cause = signal ? `was killed by ${signal}` : `exited with status ${status}`;
      exitError = new Error(`${executable} serve ${cause}${status ? `: ${lastLogLine}` : ""}`);
      return status;
    } catch (/** @type {any} */ error) {
      serve.stdin.end();
      exitError = new Error(`cannot run ${executable} serve: ${error.message}`);
    } finally {
      for (const call of pendingCalls.values()) call.reject(exitError);
      for (const controller of pendingRequests.values()) controller.abort();
    }
  }

  serve.stdin.on("error", () => {}); // EPIPE after serve exits; waitForExit rejects the calls
  const exitStatus = waitForExit();

  return {
    pid: serve.pid,
    /** Resolves, with the reason, once serve has exited. */
    exited: exitStatus.then(() => /** @type {Error} */ (exitError)),
    /** @type {(method: string, params?: object, signal?: AbortSignal) => Promise<any>} */
    async call(method, params, signal) {
      if (exitError) throw exitError;
      const call = Promise.withResolvers();
      const id = ++lastId;
      sendMessage({ id, method, params });
      pendingCalls.set(id, call);
      const cancel = () => sendMessage({ method: "$/cancel_request", params: { requestId: id } });
      const listener = signal && addAbortListener(signal, cancel); // Wine's Node has no `using`
      return call.promise.finally(() => listener?.[Symbol.dispose]());
    },
    /** Closes every session. Resolves with serve's exit status after their process trees exit. */
    stop() {
      serve.stdin.end();
      return exitStatus;
    },
  };
}

/** @param {string} method */
export function createMethodNotFoundError(method) {
  return Object.assign(new Error(`Method not found: ${method}`), { code: METHOD_NOT_FOUND });
}

/**
 * `node:readline` also ends a line at U+2028 and U+2029, which a JSON string may contain.
 * @param {import("node:stream").Readable} stream
 */
async function* readLines(stream) {
  let partialLine = "";
  for await (const chunk of stream.setEncoding("utf8")) {
    const lines = chunk.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    yield* lines;
  }
}
