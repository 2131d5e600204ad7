// Preloaded into acpx under Wine 8, whose file system its lock files cannot use otherwise.
const fs = require("node:fs");

// Wine lacks the NT calls of the native addon.
process.env.FS_SAFE_NATIVE_MODE = "off";

// Wine defers an unlink while the file is open, so the link count stays 2. Report no hard links.
fs.linkSync = () => {
  throw Object.assign(new Error("hard links are disabled"), { code: "ENOTSUP" });
};

// Without mountmgr.sys every device id is 0, which acpx takes for an unknown file identity.
Object.defineProperty(Object.getPrototypeOf(fs.Stats.prototype), "dev", {
  set(dev) {
    const value = typeof dev === "bigint" ? 1n : 1;
    Object.defineProperty(this, "dev", { value, enumerable: true, writable: true });
  },
});
