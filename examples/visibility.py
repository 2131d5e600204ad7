"""Print which requesters can see a session that `main` spawned for another agent."""

from leash_controller import Access, Row, can_see_session_row

child_row = Row("agent:codex:acp:1", spawned_by="agent:main:main")

for requester in ("agent:main:main", "agent:main:cron:nightly"):
    for visibility in ("self", "tree", "all"):
        decision = can_see_session_row(child_row, Access(requester, visibility))
        print(f"{requester:24} {visibility:5} {decision.allowed!s:6} {decision.reason}")
