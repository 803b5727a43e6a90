"""The arithmetic of a bin, compiled by numba. A call of numpy costs more than a bin's numbers do.

Each row is computed alone, so a bin's result is the same however bins are cut or batched. numba checks no
index, so each function checks its shapes. They share a file since numba's cache sees a change only there.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

# Sums may be reordered, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy", "nogil": True}

IN1, IN2, IN3 = (numba.types.Array(numba.float32, axes, "C", readonly=True) for axes in (1, 2, 3))
OUT1, OUT2, OUT3, OUT4 = (numba.types.Array(numba.float32, axes, "C") for axes in (1, 2, 3, 4))
# These two may lie in memory in any order.
TABLE, COUNTS = (numba.types.Array(kind, 2, "A", readonly=True) for kind in (numba.float32, numba.uint8))


def _compiled(*arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile for these types alone and at once, so that no live bin ever waits for the compiler."""

    def compile_(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit([arguments], cache=True, **_OPTIONS)(function)
        except Exception:  # there is nowhere to write the cache, or it is damaged
            return numba.njit([arguments], **_OPTIONS)(function)

    return compile_


def aligned(weights: np.ndarray) -> np.ndarray:
    """A float32 copy that begins at a line of the processor's cache, which it then reads a third faster."""
    room = np.empty(weights.size + 16, np.float32)
    copy = room[-room.ctypes.data % 64 // 4 :][: weights.size].reshape(weights.shape)
    copy[...] = weights
    return copy


@_compiled(IN2, IN2, IN1, OUT2)
def _add_linear(rows: np.ndarray, weights: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """out += rows @ weights.T + bias. Four columns share each pass over a row, to spare loads."""
    assert weights.shape == (len(bias), rows.shape[1]) and out.shape == (len(rows), len(bias))
    last = len(bias) - 1
    for a in range(0, len(bias), 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        for row in range(len(rows)):
            sum_a, sum_b = out[row, a] + bias[a], out[row, b] + bias[b]
            sum_c, sum_d = out[row, c] + bias[c], out[row, d] + bias[d]
            for term in range(rows.shape[1]):
                sum_a += rows[row, term] * weights[a, term]
                sum_b += rows[row, term] * weights[b, term]
                sum_c += rows[row, term] * weights[c, term]
                sum_d += rows[row, term] * weights[d, term]
            out[row, a], out[row, b], out[row, c], out[row, d] = sum_a, sum_b, sum_c, sum_d


@_compiled(numba.float32)
def _tanh(value: Any) -> Any:
    """Lambert's continued fraction, to float32's precision. The C library's takes one number at a time."""
    value = min(max(value, np.float32(-9)), np.float32(9))
    top, bottom = np.float32(0), np.float32(1)
    for odd in range(25, 1, -2):
        top, bottom = value * value * bottom, np.float32(odd) * bottom + top
    return value * bottom / (bottom + top)


@_compiled(COUNTS, numba.boolean, IN1, IN1, numba.float32, numba.optional(TABLE), OUT2)
def scale(
    counts: np.ndarray,
    root: bool,
    gain: np.ndarray,
    offset: np.ndarray,
    limit: float,
    adapter: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """See `Scaling`."""
    assert out.shape == counts.shape == (len(counts), len(gain)) and len(offset) == len(gain)
    for row in range(len(counts)):
        for unit in range(len(gain)):
            count = np.float32(counts[row, unit])
            value = (np.sqrt(count) if root else count) * gain[unit] + offset[unit]
            out[row, unit] = min(max(value, -limit), limit)
    if adapter is not None:
        unmixed = out.copy()
        out.fill(0)
        _add_linear(unmixed, np.ascontiguousarray(adapter.T), np.zeros_like(gain), out)


@_compiled(TABLE, TABLE, IN1, TABLE, IN1, IN1, IN1, OUT2)
def read_out(
    features: np.ndarray,
    prediction: np.ndarray,
    gain: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    out: np.ndarray,
) -> bool:
    """See `Readout`. `out` must be zero. Says whether the sums were finite."""
    assert prediction.shape == out.shape and len(gain) == len(bias) == len(low) == len(high)
    _add_linear(np.ascontiguousarray(features), np.ascontiguousarray(weights.T), bias, out)
    finite = True
    for row in range(len(out)):
        for muscle in range(len(bias)):
            value = out[row, muscle] + prediction[row, muscle] * gain[muscle]
            out[row, muscle] = min(max(value, low[muscle]), high[muscle])
            # A prediction too large to square has run away, though clipping would hide it.
            finite &= np.isfinite(value) & np.isfinite(prediction[row, muscle] * prediction[row, muscle])
    return finite


@_compiled(COUNTS, numba.float64, OUT1)
def sum_calm(counts: np.ndarray, most: float, out: np.ndarray) -> tuple[int, int]:
    """Add the bins that hold at most `most` spikes to `out`. Gives their number, and the spikes of all."""
    assert counts.shape[1] == len(out)
    rows, calm, spikes = np.ascontiguousarray(counts), 0, 0
    for row in range(len(rows)):
        total: Any = np.int64(rows[row].sum())
        spikes += total
        if total <= most:
            calm += 1
            for unit in range(len(out)):
                out[unit] += rows[row, unit]
    return calm, spikes


@_compiled(OUT1, OUT2, IN1)
def leak(state: np.ndarray, drive: np.ndarray, decay: np.ndarray) -> None:
    """Turn each bin's `drive` into level = drive + decay × the level before, and `state` into the last."""
    assert len(state) == drive.shape[1] == len(decay)
    for row in range(len(drive)):
        for channel in range(len(decay)):
            state[channel] = drive[row, channel] = drive[row, channel] + decay[channel] * state[channel]


@_compiled(OUT3, IN3, OUT4, OUT3, OUT3, IN2, IN1, IN3, IN2, IN2, IN3, IN2, IN2, IN1)
def advance_stream(
    states: np.ndarray,
    inputs: np.ndarray,
    levels: np.ndarray,
    features: np.ndarray,
    prediction: np.ndarray,
    embed: np.ndarray,
    embed_bias: np.ndarray,
    expand: np.ndarray,
    expand_bias: np.ndarray,
    decay: np.ndarray,
    contract: np.ndarray,
    contract_bias: np.ndarray,
    head: np.ndarray,
    head_bias: np.ndarray,
) -> None:
    """See `Stream`. It moves `states` on, and fills the three after `inputs`, which must be zero.

    `levels` is (layers, sessions, bins, channels). They are kept halved: silu(2h) = h (1 + tanh h).
    """
    assert states.shape == (len(inputs), *decay.shape) and levels.shape[:2] == (len(decay), len(inputs))
    rows = inputs.shape[0] * inputs.shape[1]
    latent, active = features.reshape(rows, -1), np.empty((rows, levels.shape[3]), np.float32)
    _add_linear(inputs.reshape(rows, -1), embed, embed_bias, latent)
    for layer in range(len(decay)):
        level = levels[layer].reshape(active.shape)
        _add_linear(latent, expand[layer], expand_bias[layer], level)
        for session in range(len(states)):
            leak(states[session, layer], levels[layer, session], decay[layer])
        for row in range(rows):
            for channel in range(level.shape[1]):
                active[row, channel] = level[row, channel] * (np.float32(1) + _tanh(level[row, channel]))
        _add_linear(active, contract[layer], contract_bias[layer], latent)
    _add_linear(latent, head, head_bias, prediction.reshape(rows, -1))
