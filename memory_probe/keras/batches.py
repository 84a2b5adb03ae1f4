"""The largest batch that a model can train on, found by planning."""

import contextlib
import functools
import gc
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from memory_probe.errors import BudgetError, InputError
from memory_probe.fit import search
from memory_probe.keras.rewiring import training_of
from memory_probe.rewiring.request import Request
from memory_probe.rewiring.sizing import Batch, Sizer
from memory_probe.units import format_size, parse_size

# As shares of the step's tensors: Grappler and the executor don't quite follow the plan.
_SPARE = 0.09
_SPARE_IF_REWIRED = 0.6  # it has few large blocks, and a spoilt or swapped one counts for much
_SPARE_FOR_CUDNN = 0.3  # its autotuner needs room for one algorithm, beside its copies
_AIM = 0.99  # of the limit, since the search may near its aim from above and never cross it


def largest_batch(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    rewired: bool = False,
    budget: int | str | None = None,
) -> int:
    """The largest batch that the compiled `model` can train on, beside what is in use now.

    No step is run, and the weights, the optimizer and the metrics are left as they were.

    Args:
        x, y: arrays of one example or more. Only their dtypes and shapes matter, but if `fit` will
            get arrays, give them whole, since it keeps a copy on the device. `x` may instead be
            a `tf.data.Dataset` or a `PyDataset`.
        rewired: whether the model will train under `memory_probe.keras.rewire`.
        budget: the most that the device may hold, if that is to be less than its limit.
    """
    most = None if budget in (None, "auto") else parse_size(budget or 0)
    training = training_of(model, Request(None, ()), "largest_batch")
    training._require_compiled()
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise InputError(
            "largest_batch() plans for one device: build the model outside the strategy, and "
            "multiply the answer by the number of replicas"
        )
    example, rows = _example(model, x, y)
    fitting: dict[int, Callable[[], float]] = {}
    limits: list[int] = []

    def measure(size: int, _is_limited: bool) -> search.Run:
        # Traced anew with its real size, as a model may ask for that.
        batch = tf.nest.map_structure(lambda e: tf.TensorSpec([size, *e.shape], e.dtype), example)
        parts = [Batch(part.shape, part.dtype) for part in tf.nest.flatten(batch)]
        sizer = Sizer(training._traced_step().get_concrete_function(batch), parts, compiling=True)
        peak = sizer.rewired() if rewired else sizer.plain()
        spare = _SPARE_FOR_CUDNN if sizer.calls_cudnn else _SPARE
        if rewired and peak.schedule and not peak.why_plain:
            spare = _SPARE_IF_REWIRED
        least, limit = sizer.least_pool(peak), sizer.pool.limit()
        if most is not None and most < limit:  # a pool with room to spare rounds its blocks up
            least, limit = peak.in_blocks.highest, most
        step = max(least, peak.in_tensors * (1 + spare))
        # fit copies arrays to the device whole, and then takes each batch from that copy.
        batch_bytes = sum(part.bytes for part in parts)
        data = [batch_bytes // size * max(size, rows), batch_bytes]
        needed = sizer.in_use + sum(data) + int(step)
        limits.append(limit)
        if needed <= limit:
            fitting[size] = functools.partial(sizer.share_that_runs, peak, data, spare)
        return search.Run(size, True, needed, int(limit * _AIM))

    gc.collect()  # models that are done with would count as in use
    with _spare_optimizer(model):
        runs = search.largest_batch(measure).runs
        best = max(fitting, default=0)
        share = fitting[best]() if best else 0
        fitting.clear()  # or the traces would keep the spare optimizer
    if best:
        return max(1, int(best * share))
    least = min(runs)
    raise BudgetError(
        f"no batch fits in {format_size(limits[0])}: a batch of {least.batch} needs "
        f"{format_size(least.needed_bytes or 0)}, with what is in use now",
        least.needed_bytes or 0,
    )


def _example(model: keras.Model, x: Any, y: Any) -> tuple[Any, int]:
    """The specs of one example, and how many of them `fit` will keep on the device."""
    if isinstance(x, tf.data.Dataset):
        data, is_kept = x.element_spec, False
    elif isinstance(x, keras.utils.Sequence):
        data, is_kept = x[0], False
    else:
        data, is_kept = keras.utils.pack_x_y_sample_weight(x, y), True
    example, rows = keras.tree.map_structure(_spec, data), 1
    first, inputs = tf.nest.flatten(example)[0], getattr(model, "inputs", None)
    is_single = inputs and len(inputs) == 1 and len(inputs[0].shape) > (first.shape.rank or 0)
    if first.shape.rank and not is_single:
        example = tf.nest.map_structure(lambda e: tf.TensorSpec(e.shape[1:], e.dtype), example)
        rows = first.shape[0] if is_kept else 1
    if unknown := [e.shape for e in tf.nest.flatten(example) if not e.shape.is_fully_defined()]:
        raise InputError(
            f"the dataset's examples have the open shape {unknown[0]}: give largest_batch() "
            "arrays of the largest example"
        )
    return example, rows


def _spec(part: Any) -> tf.TensorSpec:
    """With the dtype that Keras would give it."""
    array = np.asarray(part) if isinstance(part, numbers.Number) else part
    if not hasattr(array, "shape"):
        raise InputError(
            "largest_batch() takes arrays, a tf.data.Dataset or a PyDataset, not "
            f"{type(part).__name__}. For a generator, give one of its batches"
        )
    dtype = tf.as_dtype(array.dtype)
    return tf.TensorSpec(array.shape, keras.config.floatx() if dtype == tf.float64 else dtype)


@contextlib.contextmanager
def _spare_optimizer(model: keras.Model) -> Iterator[None]:
    """Tracing a step gives a new optimizer its slots, so a copy takes its place."""
    optimizer = model.optimizer
    if optimizer is not None and not getattr(optimizer, "built", True):
        model.optimizer = type(optimizer).from_config(optimizer.get_config())
    try:
        yield
    finally:
        model.optimizer = optimizer
        gc.collect()
