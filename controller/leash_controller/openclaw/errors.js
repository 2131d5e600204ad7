// Translates serve's errors into the Gateway's, which it recognises by their `code`.

export const UNSUPPORTED_CONTROL = "ACP_BACKEND_UNSUPPORTED_CONTROL";

/**
 * Agents often answer "Internal error", and give the cause only in `data`.
 * @param {any} error
 */
export function describeError({ message, data }) {
  const parts = [message, data?.details ?? data?.message];
  return parts.filter((part) => typeof part === "string").join(": ");
}

/** @type {(code: string, message: string) => Error} */
export function createGatewayError(code, message) {
  return Object.assign(new Error(message), { code });
}

/**
 * After ACP_SESSION_INIT_FAILED the Gateway replaces a stored conversation with a new one.
 * @type {(error: any, isStored: boolean) => Error}
 */
export function translateEnsureError(error, isStored) {
  const message = describeError(error);
  if (!isStored || ["not_found", "unsupported"].includes(error.data?.kind)) {
    return createGatewayError("ACP_SESSION_INIT_FAILED", message);
  }
  const advice = "the conversation is kept, so try again, or /reset the session";
  return createGatewayError("ACP_BACKEND_UNAVAILABLE", `${message}; ${advice}`);
}

/** @type {(error: any, setting: string) => Error} */
export function translateSettingError(error, setting) {
  const isFromAgent = Number.isInteger(error.code) && error.code !== 1; // 1 is the controller's
  const message = `the agent refused ${setting}: ${describeError(error)}`;
  return isFromAgent ? createGatewayError(UNSUPPORTED_CONTROL, message) : error;
}
