"""`install.py DIRECTORY` creates a virtual environment whose acp-leash runs on the macOS model.

It holds a copy of the source, in which `system/` imports the modules of `xnu/`. So the product
needs no switch for tests, and a generated wrapper's bundle includes the model.
"""

import re
import shutil
import sys
import sysconfig
import time
import venv
from pathlib import Path

MODEL_DIRECTORY = Path(__file__).parent / "xnu"
REPOSITORY_ROOT = Path(__file__).parents[4]


def install_model(directory):
    venv.create(directory, symlinks=True)
    [site_packages] = directory.glob("lib/*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    for package in REPOSITORY_ROOT.glob("*/leash_*"):
        shutil.copytree(package, site_packages / package.name)
    library = site_packages / "leash_process"
    shutil.copytree(MODEL_DIRECTORY, library / "xnu")
    with open(library / "xnu/__init__.py", "a") as file:
        boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        print(f"BOOT_TIME_TICKS = {round(boot_time * 100)}", file=file)
    module_names = "|".join(path.stem for path in MODEL_DIRECTORY.glob("[a-z]*.py"))
    for path in (library / "system").rglob("*.py"):
        if path.parent.name != "linux":  # the model is implemented with that package
            source = path.read_text().replace("sys.platform", 'str("darwin")')
            pattern = rf"(?m)^( *)(import ({module_names}))$"
            path.write_text(re.sub(pattern, r"\1from leash_process.xnu \2", source))
    (executable := directory / "bin/acp-leash").write_text(
        f"#!{directory}/bin/python\nfrom leash_controller.main import main\nmain()\n"
    )
    executable.chmod(0o755)


if __name__ == "__main__":
    install_model(Path(sys.argv[1]))
