"""`memory-probe estimate`: will a script fit a GPU, and at what batch size?"""

import argparse
import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

from memory_probe.analysis.estimate import Estimate, gpus_of
from memory_probe.cli.arguments import add_script_arguments, positive, script_words
from memory_probe.fit.search import MOST_RUNS, Run, largest_batch
from memory_probe.report.estimate import Answer, estimate_json, estimate_text, run_line
from memory_probe.report.text import counted
from memory_probe.simulation.cards import Cards
from memory_probe.simulation.catalog import find_card
from memory_probe.simulation.trials import Job, TrialError, run_trial
from memory_probe.terminal import printable, progress
from memory_probe.trace.file import write_trace
from memory_probe.trace.output import check_output

_BATCH = "{batch}"
_FILES_NAMED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"With {_BATCH} among the script's arguments, it finds the largest that fits."
    parser.add_argument(
        "--gpu", required=True, metavar="CARD", help="a name such as L4, or a card's memory: 24GiB"
    )
    parser.add_argument("--gpus", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--steps", type=positive, default=3, metavar="N", help="how many to run (default: 3)"
    )
    parser.add_argument(
        "--timeout", type=positive, metavar="SECONDS", help="the longest wait for a step"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the trace")
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    add_script_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    estimator = _Estimator(arguments)
    if arguments.output:
        check_output(arguments.output)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the child is ended too
    searches = any(_BATCH in word for word in estimator.job.words[1:])
    answer = estimator.search() if searches else estimator.judge()
    print(json.dumps(estimate_json(answer), indent=2) if arguments.json else estimate_text(answer))
    if arguments.output:
        write_trace(answer.estimate.trace, arguments.output)
    return 0


class _Estimator:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._card = find_card(arguments.gpu)
        self._cards = Cards(arguments.gpus, self._card.limit_bytes, True, self._card.capability)
        words = script_words(arguments)
        self.job = Job(words, arguments.steps, arguments.rewire, arguments.timeout)

    def judge(self) -> Answer:
        with progress("Running on a simulated GPU", None):
            estimate = self._estimate(self.job, is_limited=False)
            is_crowded = estimate.need.is_crowded(estimate.limit_bytes)
            is_fragmented = (
                estimate.fits and is_crowded and bool(self._estimate(self.job, True).failure)
            )
        return Answer(self._card.name, estimate, is_fragmented)

    def search(self) -> Answer:
        estimates: dict[tuple[int, bool], Estimate] = {}
        notes: list[str] = []

        def measure(batch: int, is_limited: bool) -> Run:
            script, *words = self.job.words
            words = [script, *(word.replace(_BATCH, str(batch)) for word in words)]
            job = dataclasses.replace(self.job, words=words)
            try:
                with progress(f"Run {len(estimates) + 1} of at most {MOST_RUNS}", None):
                    estimate = self._estimate(job, is_limited)
            except TrialError as error:
                if not estimates:
                    raise
                notes.append(f"At batch {batch:,}, {str(error).splitlines()[0]}")
                print(printable(notes[-1]), file=sys.stderr)
                return Run(batch, is_limited, None, self._card.limit_bytes)
            estimates[batch, is_limited] = estimate
            print(run_line(batch, is_limited, estimate), file=sys.stderr)
            room = _room_for(estimate, is_last_word=is_limited or batch == 1)
            return Run(batch, is_limited, room, estimate.limit_bytes)

        found = largest_batch(measure)
        fitting = [key for key, estimate in estimates.items() if estimate.fits]
        shown = (found.batch, True) if found.batch else max(fitting) if found.is_flat else None
        batch, _ = shown = shown or min(estimates)
        estimate = estimates[shown]
        is_fragmented = estimate.fits and any(
            run.batch == batch and not run.fits for run in found.runs
        )
        return Answer(self._card.name, estimate, is_fragmented, batch, found, tuple(notes))

    def _estimate(self, job: Job, is_limited: bool) -> Estimate:
        """Without the limit, a step that doesn't fit still shows its whole need."""
        cards = self._cards
        trace, outcome, files = run_trial("memory_probe.cli.trial", job, cards, is_limited)
        notes = list(outcome.notes)
        if files:
            names = ", ".join(os.path.relpath(file) for file in files[:_FILES_NAMED])
            names += ", ..." if len(files) > _FILES_NAMED else ""
            notes.append(f"Its writes to {counted(len(files), 'file')} were discarded: {names}")
        gpus, limit = gpus_of(trace), self._card.limit_bytes
        if sum(pool.at_peak.total_bytes > 4096 for pool in gpus) < cards.count:
            notes.append(f"The script didn't use all {cards.count} GPUs: has it a strategy?")
        # Reports compare the peak with the card's limit, not with that of this run.
        pools = tuple(
            dataclasses.replace(pool, limit_bytes=min(limit, pool.limit_bytes or limit))
            if pool in gpus
            else pool
            for pool in trace.pools
        )
        outcome = dataclasses.replace(outcome, notes=tuple(notes))
        return Estimate(dataclasses.replace(trace, pools=pools), outcome, limit)


def _room_for(estimate: Estimate, is_last_word: bool) -> int | None:
    """What the search steers by. Holes are only foreseen, so they never rule the answer out."""
    if estimate.failure:  # its figure is only the least that it needs
        return None
    reach = estimate.need.reach_bytes
    return max(estimate.needed_bytes, min(reach, estimate.limit_bytes) if is_last_word else reach)
