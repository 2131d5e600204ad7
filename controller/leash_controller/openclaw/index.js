// The plugin's entry point: registers the backend with OpenClaw's Gateway.
/**
 * @import { OpenClawPluginApi, OpenClawPluginServiceContext }
 *   from "openclaw/plugin-sdk/plugin-entry"
 */
import { BACKEND_ID, LeashRuntime } from "./runtime.js";

const SDK_EXPORTS = [
  "registerAcpRuntimeBackend",
  "unregisterAcpRuntimeBackend",
  "tryDispatchAcpReplyHook",
];

/**
 * OpenClaw marks this interface as private, so a release may lack it.
 * @param {string} version
 */
async function importSdk(version) {
  try {
    const sdk = await import("openclaw/plugin-sdk/acp-runtime-backend");
    const missingName = SDK_EXPORTS.find((name) => !(name in sdk));
    if (missingName) throw new Error(`${missingName} is not exported`);
    return sdk;
  } catch (cause) {
    const advice = "upgrade acp-leash, or use the acpx backend with `acp-leash run`";
    throw new Error(`OpenClaw ${version} lacks the ACP backend interface; ${advice}`, { cause });
  }
}

export default {
  id: BACKEND_ID,
  name: BACKEND_ID,
  /** @param {OpenClawPluginApi} api */
  register(api) {
    const getSdk = () => importSdk(api.runtime.version);
    /** @param {OpenClawPluginServiceContext} context */
    async function startBackend(context) {
      const sdk = await getSdk();
      const runtime = new LeashRuntime(/** @type {any} */ (api.pluginConfig), context);
      sdk.registerAcpRuntimeBackend({ id: BACKEND_ID, runtime });
      return { sdk, runtime };
    }
    /** @type {ReturnType<typeof startBackend> | undefined} */
    let starting;
    api.registerService({
      id: BACKEND_ID,
      async start(context) {
        await (starting = startBackend(context));
      },
      async stop() {
        const backend = await starting?.catch(() => undefined);
        backend?.sdk.unregisterAcpRuntimeBackend(BACKEND_ID);
        await backend?.runtime.stop();
      },
    });
    api.on(
      "reply_dispatch",
      async (event, context) => {
        const sdk = await getSdk().catch(() => undefined); // `start` has reported the error
        return sdk?.tryDispatchAcpReplyHook(event, context);
      },
      { eligibleDispatchKinds: ["acp"] },
    );
  },
};
