"""What a run on the simulation needs of a real card's pool."""

from typing import NamedTuple

import numpy as np

from memory_probe.fit import bfc
from memory_probe.fit.margin import MARGIN
from memory_probe.fit.scratch import Operations, reserve_for
from memory_probe.trace.blocks import AUTOTUNING
from memory_probe.trace.data import Pool, TraceData

_EARLIER = -1  # the name of all that is older than the first event, which no address can be


class Need(NamedTuple):
    """It doesn't depend on the card's size."""

    peak_bytes: int  # of the program's own tensors
    needed_bytes: int  # with the reserve that it can't do without
    wanted_bytes: int  # and with what is taken where there is room
    reach_bytes: int  # of its blocks and the holes between them

    def fits(self, limit_bytes: int) -> bool:
        return self.needed_bytes <= limit_bytes

    def is_crowded(self, limit_bytes: int) -> bool:
        """Whether holes could make it run out, which only a run under that limit can tell."""
        return self.reach_bytes * (1 + MARGIN) > limit_bytes

    def reserve_within(self, limit_bytes: int) -> int:
        return max(self.needed_bytes, min(self.wanted_bytes, limit_bytes)) - self.peak_bytes

    def at_least(self, peak_bytes: int) -> "Need":
        """For a run that ended before its peak."""
        more = max(0, peak_bytes - self.peak_bytes)
        return Need(*(size + more for size in self))


def need_of(
    trace: TraceData, pool: Pool, operations: Operations, rows: slice = slice(None)
) -> Need:
    """During the events `rows` of a GPU's `pool`."""
    events = pool.events
    start, stop, _ = rows.indices(len(events))
    is_tuning = np.array([holder.op.endswith(AUTOTUNING) for holder in trace.holders])
    is_own = ~is_tuning[events.holder[:stop]]
    earlier = pool.at_end.total_bytes - int(events.bytes.sum())
    levels = earlier + np.insert(np.cumsum(events.bytes[:stop] * is_own), 0, 0)
    peak = int(levels[start:].max(initial=levels[-1]))
    sizes = events.requested_bytes[:stop] * is_own
    use = bfc.replay(
        [(_EARLIER, earlier), *zip(events.address[:stop].tolist(), sizes.tolist(), strict=True)]
    )
    asked = earlier + np.insert(np.cumsum(sizes), 0, 0)
    in_blocks = int((asked + use.unused_bytes[1:])[start:].max(initial=0))
    largest = int(sizes[start:].max(initial=0))
    needed, wanted = reserve_for(operations, peak, int(levels[-1]), largest, in_blocks - peak)
    return Need(peak, peak + needed, peak + wanted, use.reach_bytes)
