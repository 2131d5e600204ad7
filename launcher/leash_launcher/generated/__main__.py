"""`python -m leash_launcher.generated STATE_DIRECTORY` rewrites the generated scripts.

An outdated script runs this command, so it is part of the stored format.
"""

import sys

from ..state_directory import StateDirectory
from .runtime import refresh_runtime

refresh_runtime(StateDirectory(sys.argv[1]))
