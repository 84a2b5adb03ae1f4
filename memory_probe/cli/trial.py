"""The child of `memory-probe estimate`: runs the script until enough steps are recorded."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec
import wrapt

from memory_probe.analysis.estimate import Outcome, gpus_of
from memory_probe.cli.script import NOT_REWIRED, Rewiring, run_as_main
from memory_probe.report.text import counted
from memory_probe.simulation import guard
from memory_probe.simulation.process import keep_settings
from memory_probe.simulation.trials import JOB, OUTCOME, TRACE, Job
from memory_probe.trace.data import TraceData
from memory_probe.trace.file import write_trace

if TYPE_CHECKING:
    from memory_probe.runtime.recorder import Recorder
    from memory_probe.simulation.steps import Steps

_PATIENCE_SECONDS = 300  # for loading data, tracing and compiling
_LOOP_SECONDS = 30  # no step keeps a GPU that computes nothing busy for so long
_LAYER_OP = re.compile(r"MatMul|Conv[23]D|Einsum")
_NO_STEP = "it computed no gradients, and ran no model and no tf.function that has variables"


class Trial:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._job = msgspec.json.decode((scratch / JOB).read_bytes(), type=Job)
        self._process, self._parent = os.getpid(), os.getppid()
        self._ending = threading.RLock()
        self._rewiring = Rewiring() if self._job.rewire else None
        self._recorder: Recorder | None = None
        self._steps: Steps | None = None

    def run(self) -> NoReturn:
        wrapt.register_post_import_hook(self._start, "tensorflow")
        threading.Thread(target=self._watch, daemon=True).start()
        ending = run_as_main(self._job.words)
        if ending.status:
            self._end(
                "the script failed on the simulated GPU. If it works on a real one, it may be "
                "checking values, which aren't computed here."
            )
        self._end(has_ended=True)

    def _start(self, _tensorflow: object) -> None:
        from memory_probe.runtime.recorder import Recorder
        from memory_probe.simulation.steps import Steps

        self._recorder = Recorder(on_out_of_memory=self._end)
        self._recorder.start(name_variables=False)  # there are none yet
        self._steps = Steps(self._job.steps, self._end)

    def _watch(self) -> None:
        start = calm = time.monotonic()
        highest = 0
        while os.getppid() == self._parent:
            time.sleep(1)
            now, latest = time.monotonic(), self._steps.latest if self._steps else start
            uses = self._recorder.take_intervals() if self._recorder else {}
            gpus = [use for device, use in uses.items() if device.startswith("GPU")]
            peak = sum(use.peak_bytes for use in gpus)
            if peak > highest or all(use.peak_bytes == use.lowest_bytes for use in gpus):
                calm, highest = now, max(peak, highest)
            if now - latest > (self._job.timeout_seconds or _PATIENCE_SECONDS):
                self._give_up(f"finished no step in {now - latest:.0f} s")
            if now - max(calm, latest) > (self._job.timeout_seconds or _LOOP_SECONDS):
                self._give_up(f"ran GPU ops for {now - calm:.0f} s without finishing a step")
        os.killpg(0, signal.SIGKILL)

    def _give_up(self, what: str) -> NoReturn:
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        script = os.path.abspath(self._job.words[0])
        lines = [f", at line {each.lineno}" for each in frames if each.filename == script]
        self._end(
            f"the script {what}, and was ended{''.join(lines[-1:])}. A loop that waits for a "
            "value from the GPU never ends here, since none is computed. If the script is only "
            "slow, raise --timeout."
        )

    def _end(self, problem: str = "", has_ended: bool = False) -> NoReturn:
        """Leaves at once, so that no `finally` block, callback or exit handler runs."""
        if os.getpid() != self._process:  # a child that the script forked
            os._exit(0)
        with self._ending:
            try:
                outcome = Outcome(problem=problem) if problem else self._measure(has_ended)
                (self._scratch / OUTCOME).write_bytes(msgspec.json.encode(outcome))
            except BaseException:
                traceback.print_exc()
            os._exit(1)

    def _measure(self, has_ended: bool) -> Outcome:
        if not self._recorder or not self._steps:
            return Outcome(problem="the script ended without a step: it never imported TensorFlow")
        from memory_probe.simulation.operations import operations_so_far

        trace = self._recorder.stop()
        if not (steps := _steps_taken(self._steps, trace)):
            return Outcome(problem=f"the script ended without a step: {_NO_STEP}")
        if not any(pool.at_peak.total_bytes > 4096 for pool in gpus_of(trace)):
            return Outcome(problem="the script's steps used no GPU: does it hide them?")
        write_trace(trace, self._scratch / TRACE)
        notes = self._steps.gaps()
        if self._rewiring and not self._rewiring.was_used:
            notes.append(NOT_REWIRED)
        if not has_ended:
            notes.append(
                "The rest of the script wasn't run: larger shapes, another model or unfrozen "
                "layers later on would need more."
            )
        return Outcome(steps, tuple(notes), operations_so_far())


def _steps_taken(steps: "Steps", trace: TraceData) -> str:
    if steps.training:
        return counted(max(steps.training.values()), "training step")
    if steps.inference:
        return counted(max(steps.inference.values()), "inference step")
    if trace.failures:
        return "a part of a step"
    return "the whole script" if any(_LAYER_OP.search(each.op) for each in trace.holders) else ""


if __name__ == "__main__":
    guard.refuse_other_writes()
    keep_settings()
    Trial(Path(sys.argv[1])).run()
