# The back end is selected at import, so these must not load before ACP_LEASH_BACKEND is set.
__lazy_modules__ = ["chaos_run.gateway_driver", "chaos_run.oracle", "chaos_run.proxy_driver"]

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import MACOS

from .gateway_driver import GatewayDriver
from .oracle import ProcessOracle
from .proxy_driver import ProxyDriver

LIFETIMES_PER_PROXY = 50

parser = argparse.ArgumentParser(prog="scripts/chaos")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--lifetimes", type=int, default=5000, help="sessions to start (5000)")
parser.add_argument("--proxies", type=int, help=f"proxies to run (lifetimes/{LIFETIMES_PER_PROXY})")
parser.add_argument("--backend", choices=("linux", "portable"), default="linux")
options = parser.parse_args()
if options.proxies is None:
    # On macOS, the hidden environment of `sleep` lets every orphan of a thread escape.
    options.proxies = 0 if MACOS else options.lifetimes // LIFETIMES_PER_PROXY
if os.getppid() != 1 or os.getpid() > 10:
    sys.exit("chaos_run forces PID reuse, so it needs the PID namespace that scripts/chaos creates")
os.environ["ACP_LEASH_BACKEND"] = options.backend

rng, counters, start_time = random.Random(options.seed), Counter(), time.monotonic()
with tempfile.TemporaryDirectory(prefix="chaos") as scratch, ProcessOracle(rng, counters) as oracle:
    # The second Gateway is never killed, so that a resource leak accumulates over the whole run.
    drivers = [
        GatewayDriver(Path(scratch, "a"), oracle, rng, counters, may_kill_gateway=True),
        GatewayDriver(Path(scratch, "b"), oracle, rng, counters, may_kill_gateway=False),
    ]
    usage_samples = []
    while counters["session lifetimes"] < options.lifetimes:
        target, control = rng.sample(drivers, 2)
        control.open_control_session()
        target.run_round()
        oracle.check_invariants(target)
        control.close_control_session()
        oracle.check_invariants(control)
        usage_samples.append(drivers[1].measure_gateway())
    for index in range(options.proxies):
        control = rng.choice(drivers)
        control.open_control_session()
        with ProxyDriver(Path(scratch, f"proxy{index}"), oracle, rng, counters) as proxy:
            proxy.run_lifetime()
        control.close_control_session()
    for driver in drivers:
        driver.shut_down()

for name, count in sorted(counters.items()):
    print(f"{count:7} {name}")
(early_fds, early_mb), (fds, mb) = usage_samples[len(usage_samples) // 4], usage_samples[-1]
print(f"serve at 25% and 100% of the run: {early_fds} and {fds} descriptors, ", end="")
print(f"{early_mb:.1f} and {mb:.1f} MB")
assert fds <= early_fds + 2 and mb < early_mb + 7.5, "serve leaks descriptors or memory"
print(f"All invariants held: seed {options.seed}, {time.monotonic() - start_time:.0f} s.")
