import os

import pytest


def skip_unavailable(reason):
    """Skip the test, or fail it if ACP_LEASH_TEST_ALL is set."""
    (pytest.fail if os.environ.get("ACP_LEASH_TEST_ALL") else pytest.skip)(reason)
