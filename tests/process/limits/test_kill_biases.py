"""The biases make the kernel's score, size plus `oom_score_adj`, follow the victims' ranks."""

import pytest

from leash_process.limits.victims import VictimRank, compute_kill_biases
from support.process_tables import make_process

LIMIT_BYTES = 1000  # so that a byte is one point of the score
USER_SERVICE_ADJUSTMENT, MAX_ADJUSTMENT = 200, 1000


@pytest.mark.parametrize("sizes", [(520, 280, 140), (690, 300, 1), (10, 700, 1), (1, 1, 900)])
def test_scores_follow_ranks_within_adjustment_range(sizes):
    processes = [make_process(pid, 1, 1, resident_bytes=size) for pid, size in enumerate(sizes, 2)]
    biases = compute_kill_biases(dict(zip(processes, VictimRank, strict=True)), LIMIT_BYTES)
    adapter_score, spared_score, unspared_score = (
        p.resident_bytes + min(USER_SERVICE_ADJUSTMENT + biases[p] * LIMIT_BYTES, MAX_ADJUSTMENT)
        for p in processes
    )
    assert adapter_score < spared_score < unspared_score
