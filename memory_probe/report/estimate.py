"""The answer of `memory-probe estimate`."""

from typing import Any, NamedTuple

from memory_probe.analysis.estimate import Estimate
from memory_probe.analysis.peak import best_key, group_blocks
from memory_probe.fit.search import Found
from memory_probe.report.selection import Selection
from memory_probe.report.text import format_share, name_cell, plain_table
from memory_probe.terminal import printable, render
from memory_probe.trace.blocks import OPTIMIZER_STATE, WEIGHTS
from memory_probe.units import format_size

_ROWS = 6
_XLA_MAY_SAVE = 2  # times the limit; its own recomputing has been seen to halve a need
_LARGE_SHARE = 0.9  # of the limit; a largest batch that needs less was held back by something else


class Answer(NamedTuple):
    gpu: str
    estimate: Estimate
    is_fragmented: bool = False  # its need is within the limit, but it ran out under it
    batch: int | None = None  # of the estimate, in a search
    found: Found | None = None
    notes: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.estimate.fits and not self.is_fragmented


def run_line(batch: int, is_limited: bool, estimate: Estimate) -> str:
    verdict = "fits" if estimate.fits else "doesn't fit"
    result = f"needs {format_size(estimate.needed_bytes)}, {verdict}"
    limit = " under the real limit" if is_limited else ""
    return f"Batch {batch:,}{limit}: {'ran out' if estimate.failure else result}"


def estimate_text(answer: Answer) -> str:
    estimate, trace = answer.estimate, answer.estimate.trace
    batch = f" at batch {answer.batch:,}" if answer.batch else ""
    needed = estimate.needed_bytes - estimate.peak_bytes
    optional = f", of which it needs {format_size(needed)}" * (estimate.reserve_bytes > needed)
    least = "at least, " if estimate.failure else ""
    figures = plain_table("Size", f"On a simulated {estimate.pool.device}{batch}")
    for size, words in (
        (estimate.peak_bytes, f"peak, {least}over {estimate.outcome.steps}"),
        (estimate.reserve_bytes, f"reserve for cuDNN, autotuning and rounding{optional}"),
        (estimate.limit_bytes, "TensorFlow's limit"),
    ):
        figures.add_row(format_size(size), name_cell(words))
    tables = [
        Selection().table(estimate.blocks, trace, key, _ROWS, key.capitalize())
        for key in ("role", best_key(estimate.blocks, trace.holders))
    ]
    notes = [f"Note: {printable(note)}" for note in _notes(answer)]
    paragraphs = [render(_verdict(answer)), *map(render, [figures, *tables]), render(*notes)]
    return "\n\n".join(filter(None, paragraphs))


def estimate_json(answer: Answer) -> dict[str, Any]:
    estimate, found = answer.estimate, answer.found
    return {
        "gpu": answer.gpu,
        "limit_bytes": estimate.limit_bytes,
        "peak_bytes": estimate.peak_bytes,
        "reserve_bytes": estimate.reserve_bytes,
        "needed_reserve_bytes": estimate.needed_bytes - estimate.peak_bytes,
        "fits": answer.fits,
        "largest_batch": found.batch if found else None,
        "simulated": True,
        "verdict": _verdict(answer),
        "steps": estimate.outcome.steps,
        **{
            f"by_{key}": group_blocks(estimate.blocks, estimate.trace.holders, key)
            for key in ("role", "layer")
        },
        "runs": [
            {"batch": run.batch, "under_limit": run.is_limited, "fits": run.fits}
            for run in (found.runs if found else ())
        ],
        "notes": _notes(answer),
    }


def _verdict(answer: Answer) -> str:
    estimate, found = answer.estimate, answer.found
    need, limit = estimate.needed_bytes, estimate.limit_bytes
    needs = f"needs {'at least ' if estimate.failure else ''}{format_size(need)}"
    share = f"{needs}, {format_share(need, limit)} of the limit"
    if found and found.batch:
        return f"Largest batch on {answer.gpu}: {found.batch:,}. It {share}."
    if found and found.is_flat:
        return (
            f"Every batch that was tried fits on {answer.gpu}, and at {answer.batch:,} the need "
            "had stopped growing. Is the data set smaller than that, or the argument unused?"
        )
    if found and answer.fits:
        return f"No largest batch was confirmed on {answer.gpu}. Batch {answer.batch:,} {share}."
    if answer.fits:
        return f"It fits on {answer.gpu}: it {share}."
    start = "Not even a batch of 1 fits" if answer.batch == 1 else "It doesn't fit"
    if need <= limit:
        return f"{start} on {answer.gpu}: it {share}, but fragmentation makes it run out."
    return f"{start} on {answer.gpu}: it {share}. {_too_large(estimate)}"


def _too_large(estimate: Estimate) -> str:
    if estimate.peak_bytes <= estimate.limit_bytes:
        return "Its own tensors fit, but leave too little for the reserve."
    roles = group_blocks(estimate.blocks, estimate.trace.holders, "role")
    state = roles.get(WEIGHTS, 0) + roles.get(OPTIMIZER_STATE, 0)
    if state > estimate.limit_bytes:
        return f"The weights and the optimizer's state alone take {format_size(state)}."
    role, size = next(iter(roles.items()), ("", 0))
    return f"The largest part is {role}, with {format_size(size)}." if size else ""


def _notes(answer: Answer) -> list[str]:
    estimate, found = answer.estimate, answer.found
    limit = estimate.limit_bytes
    notes = [*answer.notes, *estimate.trace.notes, *estimate.outcome.notes]
    if found and found.batch and estimate.needed_bytes < _LARGE_SHARE * limit:
        above = [run.batch for run in found.runs if run.batch > found.batch and not run.fits]
        if not above or min(above) > found.batch + 1:
            failed = f"{min(above):,} failed" if above else "none that was tried failed"
            notes.insert(0, f"A larger batch may fit too: {failed}.")
    if estimate.trace.clusters and limit < estimate.needed_bytes < _XLA_MAY_SAVE * limit:
        notes.append(
            "XLA recomputes some tensors by itself when a program nears the card's size. That "
            "isn't counted, so the step may run after all, more slowly."
        )
    return notes
