"""One simulated run of a script, judged against a card's limit."""

from dataclasses import dataclass

from memory_probe.analysis.timeline import blocks_without_autotuning
from memory_probe.fit.need import need_of
from memory_probe.fit.scratch import Operations
from memory_probe.trace.allocators import is_host_memory
from memory_probe.trace.data import Pool, TraceData


@dataclass(frozen=True)
class Outcome:
    """What a run says beside its trace."""

    steps: str = ""  # "3 training steps"
    notes: tuple[str, ...] = ()
    operations: Operations = Operations()  # noqa: RUF009  (it is immutable)
    problem: str = ""  # why there is no trace


def gpus_of(trace: TraceData) -> list[Pool]:
    return [pool for pool in trace.pools if not is_host_memory(pool.name)]


class Estimate:
    """For the fullest GPU."""

    def __init__(self, trace: TraceData, outcome: Outcome, limit_bytes: int) -> None:
        self.trace, self.outcome = trace, outcome
        peaks = [(blocks_without_autotuning(trace, pool), pool) for pool in gpus_of(trace)]
        self.blocks, self.pool = max(peaks, key=lambda peak: peak[0].total_bytes)
        self.limit_bytes = min(limit_bytes, self.pool.limit_bytes or limit_bytes)
        self.need = need_of(trace, self.pool, outcome.operations)
        self.failure = next(iter(trace.failures), None)
        if self.failure:  # the least that the step needs
            asked = (self.failure.in_use_bytes or 0) + (self.failure.requested_bytes or 0)
            self.need = self.need.at_least(self.failure.needed_bytes or asked)
        self.peak_bytes, self.needed_bytes = self.need.peak_bytes, self.need.needed_bytes
        self.reserve_bytes = self.need.reserve_within(self.limit_bytes)
        self.fits = self.need.fits(self.limit_bytes) and not self.failure
