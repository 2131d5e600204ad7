"""The mutations that scripts/safeguards lists match the current source and tests."""

import runpy

import pytest

from support import REPOSITORY_ROOT

pytestmark = pytest.mark.posix_only("is platform-independent, so one run suffices")


@pytest.fixture(scope="module")
def mutations():
    return runpy.run_path(str(REPOSITORY_ROOT / "scripts/safeguards"))["MUTATIONS"]


def test_each_condition_occurs_once_and_its_mutation_compiles(mutations):
    for mutation in mutations:
        assert compile(mutation.mutate_source(REPOSITORY_ROOT), mutation.path, "exec")


def test_each_listed_test_exists(mutations):
    for mutation in mutations:
        path, _, name = mutation.test_id.partition("::")
        source = (REPOSITORY_ROOT / path).read_text(encoding="utf-8")
        assert f"def {name.partition('[')[0]}(" in source, mutation.test_id
