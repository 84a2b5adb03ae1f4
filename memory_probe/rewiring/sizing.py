"""What a traced step would take for batches that don't exist. Nothing is allocated or run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from memory_probe.fit import bfc
from memory_probe.planning.allocator import Estimate, events_of, exact, one_block
from memory_probe.planning.simulator import Schedule, simulate
from memory_probe.rewiring.costs import devices
from memory_probe.rewiring.request import Request
from memory_probe.rewiring.selection import Selector
from memory_probe.rewiring.traced import Traced

_RESIDENT_BLOCKS = 16  # their real sizes aren't known, and matter only to a pool that grows


class Batch(tf.TensorSpec):
    """Stands for a tensor on the host."""

    device = "CPU:0"

    @property
    def bytes(self) -> int:
        return int((self.shape.num_elements() or 0) * self.dtype.size)


class Peak(NamedTuple):
    in_tensors: int
    in_blocks: Estimate  # with the allocator's rounding
    schedule: Schedule | None = None  # of the first device, unless XLA lays the step out
    why_plain: str = ""  # why rewiring saves nothing, where that was asked


class Sizer:
    """Bytes are those above what is resident, on the step's first device.

    Without `compiling`, a step for XLA is counted as if TensorFlow ran it op by op.
    """

    def __init__(self, concrete: Any, arguments: Sequence[Any], compiling: bool) -> None:
        request = Request(None, ())
        self._traced = Traced(concrete, request.options, for_xla=compiling)
        self._arguments = arguments
        self._selector = Selector(self._traced, arguments, request)
        self.pool: devices.Pool = self._selector.pools[0]

    @property
    def in_use(self) -> int:
        """Without the arguments, unless they exist."""
        return self.pool.resident() - self.pool.unseen

    def plain(self) -> Peak:
        if compiler := self._selector.compiler:
            return self._compiled(compiler.plain(self._arguments))
        schedules = [self._selector.plain[device] for device in self.pool.devices]
        blocks = Estimate(*map(sum, zip(*map(self.pool.estimator(), schedules), strict=True)))
        return Peak(sum(schedule.peak for schedule in schedules), blocks, schedules[0])

    def rewired(self) -> Peak:
        selected = self._selector.select(self._selector.budgets())
        choice, compiler = selected.usages[0].total, selected.compiler
        if choice.why_plain:
            return self.plain()._replace(why_plain=choice.why_plain)
        if compiler is None:
            return Peak(choice.schedule.peak, choice.predicted, choice.schedule)
        size = compiler.measure(selected.candidate, choice.schedule, self._arguments)
        return self._compiled(size)

    def least_pool(self, peak: Peak) -> int:
        """How much of a GPU's pool has to be free for the step to run as planned."""
        if not devices.is_gpu(self.pool.devices[0]):
            return 0
        if peak.schedule is None:  # a hole that isn't split leaves nothing for XLA's results
            return one_block(peak.in_tensors, grows=True).for_budget
        # Grappler counts a new result for every op. If those don't fit it swaps tensors to the
        # host, which can raise the peak.
        return simulate(peak.schedule.problem.without_reuse(), peak.schedule.drops).peak

    def share_that_runs(self, peak: Peak, data_bytes: Sequence[int], spare: float) -> float:
        """What the holes in the device's pool leave of a step whose tensors fit."""
        if self.pool.estimator() is exact:
            return 1
        resident = [self.in_use // _RESIDENT_BLOCKS] * _RESIDENT_BLOCKS
        pool = bfc.Pool(self.pool.limit(), self.pool.grows)
        held = [(-2 - index, size) for index, size in enumerate([*resident, *data_bytes])]
        events = events_of(peak.schedule) if peak.schedule else [(0, peak.in_tensors)]

        def runs(share: float) -> bool:
            step = ((name, int(size * share)) for name, size in events)
            return not bfc.replay([*held, *step], pool).ran_out

        share = 1.0
        while share > 0.3 and not all(runs(share * d) for d in (1 + spare, 1 + spare / 2, 1)):
            share *= 0.99
        return share

    def _compiled(self, size: int) -> Peak:
        return Peak(size, self.pool.one_block(size))

    @property
    def calls_cudnn(self) -> bool:
        """Whether cuDNN will take memory that no plan counts."""
        ops = self._selector.prepared.lowered.problem.ops
        is_tuned = devices.is_gpu(self.pool.devices[0]) and not self._traced.compiled
        return is_tuned and any("Conv" in op.kind or "CudnnRNN" in op.kind for op in ops)
