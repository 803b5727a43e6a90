"""Triton kernels for CortexFM at the card's sizes: two launches a layer in place of a dozen.

Triton's blocks are powers of two, so a token's 192 channels travel as a `wide` part of 128 and a `narrow`
part of 64. Matrices are float16, shaped (outputs, inputs), with the LayerNorm before them folded in.
The numbers of units and muscles are run-time arguments, so one compilation serves every layout.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

WIDTH = tl.constexpr(192)
WIDE = tl.constexpr(128)
NARROW = tl.constexpr(64)
HEAD = tl.constexpr(32)
HIDDEN = tl.constexpr(768)
WINDOW = tl.constexpr(64)


@triton.jit
def _load(rows: tensor) -> tuple:
    return tl.load(rows + tl.arange(0, WIDE)[None, :]), tl.load(rows + WIDE + tl.arange(0, NARROW)[None, :])


@triton.jit
def _store(rows: tensor, wide: tensor, narrow: tensor) -> None:
    tl.store(rows + tl.arange(0, WIDE)[None, :], wide)
    tl.store(rows + WIDE + tl.arange(0, NARROW)[None, :], narrow)


@triton.jit
def _normalise(wide: tensor, narrow: tensor) -> tuple:
    mean = (tl.sum(wide, 1) + tl.sum(narrow, 1))[:, None] / WIDTH
    wide, narrow = wide - mean, narrow - mean
    scale = tl.rsqrt((tl.sum(wide * wide, 1) + tl.sum(narrow * narrow, 1)) / WIDTH + 1e-5)[:, None]
    return (wide * scale).to(tl.float16), (narrow * scale).to(tl.float16)


@triton.jit
def _linear(wide: tensor, narrow: tensor, weight: tensor, bias: tensor, outputs: tensor) -> tensor:
    """The given output columns of a layer with 192 inputs."""
    columns = weight + outputs[None, :] * WIDTH
    result = tl.dot(wide, tl.load(columns + tl.arange(0, WIDE)[:, None]))
    result = tl.dot(narrow, tl.load(columns + WIDE + tl.arange(0, NARROW)[:, None]), result)
    return result + tl.load(bias + outputs)[None, :]


@triton.jit
def _gelu(x: tensor) -> tensor:
    """The tanh form, within 5e-4 of the exact one: less than float16 rounds by."""
    return tl.fdiv(x, 1 + tl.exp2(x * (-2.3022082 - 0.1029432 * x * x)))


@triton.jit
def _project(
    wide: tensor,
    narrow: tensor,
    weight: tensor,
    bias: tensor,
    query_keys: tensor,
    values: tensor,
    rows: tensor,
) -> None:
    wide, narrow = _normalise(wide, narrow)
    for first in range(0, 2 * WIDTH, NARROW):
        outputs = first + tl.arange(0, NARROW)
        tl.store(
            query_keys + rows * 2 * WIDTH + outputs[None, :], _linear(wide, narrow, weight, bias, outputs)
        )
    for first in range(0, WIDTH, NARROW):
        outputs = first + tl.arange(0, NARROW)
        value = _linear(wide, narrow, weight, bias, outputs + 2 * WIDTH)
        tl.store(values + rows * WIDTH + outputs[None, :], value)


@triton.jit
def _finish(
    tokens: tensor,
    attended: tensor,
    rows: tensor,
    out_weight: tensor,
    out_bias: tensor,
    up_weight: tensor,
    up_bias: tensor,
    down_weight: tensor,
    down_bias: tensor,
    STEP: constexpr,
) -> tuple:
    """A layer after its attention. The 768 hidden channels never leave the registers."""
    attended_wide, attended_narrow = _load(attended + rows * WIDTH)
    wide, narrow = _load(tokens + rows * WIDTH)
    wide_outputs, narrow_outputs = tl.arange(0, WIDE), tl.arange(0, NARROW) + WIDE
    wide += _linear(attended_wide, attended_narrow, out_weight, out_bias, wide_outputs)
    narrow += _linear(attended_wide, attended_narrow, out_weight, out_bias, narrow_outputs)
    normal_wide, normal_narrow = _normalise(wide, narrow)
    for first in range(0, HIDDEN, STEP):
        channels = first + tl.arange(0, STEP)
        hidden = _gelu(_linear(normal_wide, normal_narrow, up_weight, up_bias, channels)).to(tl.float16)
        down = down_weight + channels[:, None]
        wide = tl.dot(hidden, tl.load(down + wide_outputs[None, :] * HIDDEN), wide)
        narrow = tl.dot(hidden, tl.load(down + narrow_outputs[None, :] * HIDDEN), narrow)
    bias_wide, bias_narrow = _load(down_bias)
    return wide + bias_wide, narrow + bias_narrow


@triton.jit(do_not_specialize=["unit_count"])
def embed(
    windows: tensor,
    unit_weight: tensor,
    positions: tensor,
    count_scale: tensor,
    weight: tensor,
    bias: tensor,
    tokens: tensor,
    query_keys: tensor,
    values: tensor,
    unit_count: int,
    length: int,
    ROWS: constexpr,
) -> None:
    """The spike tokens, and their q, k and v for the first layer. `unit_weight` is (units, 192)."""
    bins = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    wide, narrow = _load(positions + bins * WIDTH)
    for first in range(0, unit_count, 32):
        units = first + tl.arange(0, 32)
        cells = windows + (tl.program_id(1) * WINDOW + bins) * unit_count + units[None, :]
        inputs = tl.load(cells, units[None, :] < unit_count, other=0.0)
        size = tl.log(1 + tl.abs(tl.load(count_scale) * inputs))
        compressed = tl.where(inputs < 0, -size, size).to(tl.float16)
        # Past the last unit the inputs are zero, so any row of weights will do.
        weight_wide, weight_narrow = _load(unit_weight + tl.minimum(units, unit_count - 1)[:, None] * WIDTH)
        wide = tl.dot(compressed, weight_wide, wide)
        narrow = tl.dot(compressed, weight_narrow, narrow)
    rows = tl.program_id(1) * length + bins
    _store(tokens + rows * WIDTH, wide, narrow)
    _project(wide, narrow, weight, bias, query_keys, values, rows)


@triton.jit
def attend(
    query_keys: tensor,
    values: tensor,
    attended: tensor,
    emg_attended: tensor,
    emg_log_mass: tensor,
    start: int,
    length: int,
    FIRST_LAYER: constexpr,
    ROWS: constexpr,
    STEP: constexpr,
) -> None:
    """Attention for the queries from token `start` on. Queries come scaled for base-2 exponentials.

    With heads 32 wide, a running maximum and its rescaling cost as much as the products. So each row is
    shifted once, by its best score among the spike keys, and the shares go through bfloat16, which has
    float32's range. A later score 80 above that would overflow; the row is then NaN, for the caller to see.
    """
    positions = start + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    base = tl.program_id(2) * length
    channels = tl.program_id(1) * HEAD + tl.arange(0, HEAD)
    queries = tl.load(query_keys + (base + positions)[:, None] * 2 * WIDTH + channels[None, :])
    keys = query_keys + base * 2 * WIDTH + WIDTH + channels[:, None]
    values += base * WIDTH + channels[None, :]

    spikes = tl.arange(0, WINDOW)
    scores = tl.dot(queries, tl.load(keys + spikes[None, :] * 2 * WIDTH))
    shift = tl.max(scores, 1)
    shares = tl.exp2(scores - shift[:, None])
    mass = tl.sum(shares, 1)
    total = tl.dot(shares.to(tl.bfloat16), tl.load(values + spikes[:, None] * WIDTH))
    if FIRST_LAYER and tl.program_id(0) * ROWS >= WINDOW:
        constant = tl.program_id(1) * (length - WINDOW) + positions - WINDOW
        share = tl.exp2(tl.load(emg_log_mass + constant) - shift)
        mass += share
        total += share[:, None] * tl.load(
            emg_attended + constant[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
        )
    else:
        for first in range(WINDOW, length, STEP):
            others = first + tl.arange(0, STEP)
            later = tl.exp2(tl.dot(queries, tl.load(keys + others[None, :] * 2 * WIDTH)) - shift[:, None])
            mass += tl.sum(later, 1)
            total = tl.dot(later.to(tl.bfloat16), tl.load(values + others[:, None] * WIDTH), total)
    scale = tl.where(mass < 1e34, 1 / mass, float("nan"))
    tl.store(attended + (base + positions)[:, None] * WIDTH + channels[None, :], total * scale[:, None])


@triton.jit
def advance(
    tokens: tensor,
    attended: tensor,
    out_weight: tensor,
    out_bias: tensor,
    up_weight: tensor,
    up_bias: tensor,
    down_weight: tensor,
    down_bias: tensor,
    weight: tensor,
    bias: tensor,
    next_tokens: tensor,
    query_keys: tensor,
    values: tensor,
    ROWS: constexpr,
    STEP: constexpr,
) -> None:
    """From one layer's attention to the next layer's q, k and v."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    wide, narrow = _finish(
        tokens, attended, rows, out_weight, out_bias, up_weight, up_bias, down_weight, down_bias, STEP
    )
    _store(next_tokens + rows * WIDTH, wide, narrow)
    _project(wide, narrow, weight, bias, query_keys, values, rows)


@triton.jit(do_not_specialize=["muscle_count"])
def read(
    tokens: tensor,
    attended: tensor,
    out_weight: tensor,
    out_bias: tensor,
    up_weight: tensor,
    up_bias: tensor,
    down_weight: tensor,
    down_bias: tensor,
    norm_weight: tensor,
    norm_bias: tensor,
    head_weight: tensor,
    head_bias: tensor,
    emg_weight: tensor,
    emg_bias: tensor,
    outputs: tensor,
    muscle_count: int,
    length: int,
    ROWS: constexpr,
    STEP: constexpr,
) -> None:
    """From the last layer's attention to a row of features and EMG, for each group of `ROWS` muscles.

    Groups are counted back from the last muscle. A window's result is the sum of its groups' rows.
    """
    muscles = muscle_count - (tl.program_id(1) + 1) * ROWS + tl.arange(0, ROWS)
    rows = (tl.program_id(0) + 1) * length - muscle_count + muscles[:, None]
    wide, narrow = _finish(
        tokens, attended, rows, out_weight, out_bias, up_weight, up_bias, down_weight, down_bias, STEP
    )
    wide, narrow = _normalise(wide, narrow)
    gain_wide, gain_narrow = _load(norm_weight)
    bias_wide, bias_narrow = _load(norm_bias)
    wide, narrow = wide * gain_wide + bias_wide, narrow * gain_narrow + bias_narrow
    outputs += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (WIDTH + muscle_count)
    share = tl.where(muscles >= 0, 1 / muscle_count, 0.0)[:, None]
    _store(outputs, tl.sum(wide * share, 0)[None, :], tl.sum(narrow * share, 0)[None, :])

    wide, narrow = _normalise(wide, narrow)
    emg = tl.zeros([ROWS], tl.float32) + tl.load(emg_bias)
    for first in range(0, WIDTH, NARROW):
        channels = first + tl.arange(0, NARROW)
        hidden = _gelu(_linear(wide, narrow, head_weight, head_bias, channels))
        emg += tl.sum(hidden * tl.load(emg_weight + channels)[None, :], 1)
    tl.store(outputs + WIDTH + muscles, emg, muscles >= 0)
