"""`taskq_probed` without the claim cursor: every claim reads every lane from its start, as a plain one does."""

from benchmarks.programs.protocol import serve
from benchmarks.programs.taskq import describe, enqueue, install
from benchmarks.programs.taskq_probed import work
from taskq_sa._policy.claim_cursor import ClaimCursor, Range
from taskq_sa._policy.stamps import key_of


def whole_lanes(cursor: ClaimCursor) -> list[Range]:
    return [Range(lane, 0, key_of(2**63 - 1)) for lane in sorted(cursor.lanes, key=lambda lane: -lane[0])]


if __name__ == "__main__":
    ClaimCursor.ranges = whole_lanes
    ClaimCursor.advance = lambda cursor, heads: None
    serve(describe, install, enqueue, work)
