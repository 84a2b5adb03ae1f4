"""The verdict on a loop, from readings taken as it ran."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from memory_probe.analysis.growth import FEWEST_READINGS, Growth, Trend, growth_of, swing_of
from memory_probe.analysis.peak import group_labels, short_sources, sum_by_name
from memory_probe.trace.allocators import is_host_memory
from memory_probe.trace.data import TraceData

# A clean loop's resident size wanders by a few hundred KiB.
HOST_NOISE_BYTES = 1 << 20
# Pages that hold tensors are resident too, give or take this share.
_TENSOR_SLACK = 0.25
# Tensors that pile up push a step's temporaries onto fresh pages, and the pool keeps the old ones.
_TEMPORARIES_SLACK = 2
# So do batches of changing size: a pipeline has about four, each of which may need a new place.
_SWING_SLACK = 4


class Reading(NamedTuple):
    step: int
    device_bytes: Mapping[str, int]
    resident_bytes: int
    functions: int  # traced, and still registered with the runtime
    # Only the blocks that were there at the first reading, or still are at the last.
    lasting_bytes: Mapping[str, int]


@dataclass(frozen=True)
class Trends:
    steps: int
    devices: dict[str, Growth]
    host: Growth  # beyond the tensors on the CPU
    traces_per_step: float

    @property
    def tensor_bytes_per_step(self) -> float:
        return sum(growth.per_step for growth in self.devices.values())

    @property
    def verdict(self) -> str:
        trends = {growth.trend for growth in self.devices.values()}
        tensors, host = Trend.STEADY in trends, self.host.trend is Trend.STEADY
        if host and self.traces_per_step and self.tensor_bytes_per_step < self.host.per_step / 10:
            return "host"  # those few bytes are the constants of the new graphs
        if tensors:
            return "both" if host else "tensors"
        if host:
            return "host"
        return "inconclusive" if Trend.UNSETTLED in {*trends, self.host.trend} else "none"


def trends_of(readings: Sequence[Reading], temporaries: int = 0) -> Trends:
    """`temporaries` is what a step takes on the CPU and gives back, if tensors pile up there."""
    steps = [reading.step for reading in readings]
    functions = growth_of(steps, [reading.functions for reading in readings], noise=0)
    traces_per_step = functions.per_step if functions.trend is Trend.STEADY else 0.0

    on_cpu = [
        sum(size for name, size in reading.device_bytes.items() if is_host_memory(name))
        for reading in readings
    ]
    beyond_tensors = [r.resident_bytes - held for r, held in zip(readings, on_cpu, strict=True)]
    spread = max(_TEMPORARIES_SLACK * temporaries, _SWING_SLACK * swing_of(on_cpu))
    # Graphs that pile up are counted exactly, so the resident size need only agree.
    noise = 0 if traces_per_step else HOST_NOISE_BYTES + spread
    host = growth_of(steps, beyond_tensors, noise + _TENSOR_SLACK * (max(on_cpu) - min(on_cpu)))
    devices = {device: _tensor_growth(readings, device) for device in readings[-1].device_bytes}
    return Trends(steps[-1] - steps[0], devices, host, traces_per_step)


def _tensor_growth(readings: Sequence[Reading], device: str) -> Growth:
    steps = [reading.step for reading in readings]
    total = growth_of(steps, [reading.device_bytes.get(device, 0) for reading in readings], noise=0)
    # Batches in flight can drown a leak. They last only when made at either end of the run.
    inner = readings[1:-2]
    if total.trend is Trend.STEADY or len(inner) < FEWEST_READINGS:
        return total
    lasting = [reading.lasting_bytes.get(device, 0) for reading in inner]
    growth = growth_of([reading.step for reading in inner], lasting, noise=0)
    swings = any(
        a.device_bytes.get(device, 0) > b.device_bytes.get(device, 0)
        for a, b in itertools.pairwise(readings)
    )
    return growth if swings and growth.trend is Trend.STEADY else total


def piling_holders(before: TraceData, after: TraceData, steps: int) -> dict[str, int]:
    """The bytes a step that each op and line gained between the ends of two traces."""

    def gains(column: str) -> dict[str, int]:
        lost = ((name, -size) for name, size in _held_at_end(before, column))
        changes = sum_by_name([*_held_at_end(after, column), *lost])
        return {name: size for name, size in changes.items() if size > 0}

    # State that is replaced may land in a larger block, which is no gain.
    asked = gains("requested_bytes")
    return {name: -(-size // steps) for name, size in gains("bytes").items() if name in asked}


def cpu_temporaries(trace: TraceData) -> int:
    """How far the CPU's peak was above its end."""
    pools = (pool for pool in trace.pools if pool.device == "CPU:0")
    return sum(pool.at_peak.total_bytes - pool.at_end.total_bytes for pool in pools)


def _held_at_end(trace: TraceData, column: str) -> list[tuple[str, int]]:
    sources = short_sources(holder.source for holder in trace.holders)
    labels = [
        (holder.op or "(unattributed)") + (f" at {sources[holder.source]}" if holder.source else "")
        for holder in trace.holders
    ]
    ends = (replace(pool.at_end, bytes=getattr(pool.at_end, column)) for pool in trace.pools)
    return [row for blocks in ends for row in group_labels(blocks, labels, "op").items()]
