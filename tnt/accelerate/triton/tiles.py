"""What the kernels share. A tile holds the words of a few sentences, one a row, padded with zero columns.

`PLAN` is a `launch.Plan`. `weights` and `sums` are `InnerWeights` of pointers.
"""

import triton
import triton.language as tl

from tnt.accelerate import backend

WORDS = tl.constexpr(backend.WORDS)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """total + a @ b in float32, where `total` may be None."""
    return tl.dot(a.to(PLAN.dtype), b.to(PLAN.dtype), total, input_precision=PLAN.precision)


@triton.jit
def _window(rows: tl.tensor, columns: tl.tensor, stride: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * stride + column, (row < rows) & (column < columns)


@triton.jit
def load(
    start: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """rows x columns of a matrix, padded to ROWS x COLUMNS."""
    offsets, inside = _window(rows, columns, stride, ROWS, COLUMNS)
    return tl.load(start + offsets, inside, 0.0)


@triton.jit
def add_to(start: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: int, values: tl.tensor) -> None:
    """Adds to sums that no other program touches."""
    offsets, inside = _window(rows, columns, stride, values.shape[0], values.shape[1])
    tl.store(start + offsets, tl.load(start + offsets, inside, 0.0) + values, inside)


@triton.jit
def load_row(start: tl.tensor, count: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, COUNT)
    return tl.load(start + index, index < count, 0.0).to(tl.float32)[None, :]


@triton.jit
def add_rows_to(start: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    """Adds all the rows to one row of sums that no other program touches."""
    index = tl.arange(0, values.shape[1])
    tl.store(start + index, tl.load(start + index, index < count, 0.0) + tl.sum(values, 0), index < count)


@triton.jit
def _tile(tile: tl.tensor, sentences: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """Where the tile starts, in 64 bits, and how many words it has."""
    words = tl.minimum(sentences - tile * PLAN.sentences, PLAN.sentences) * WORDS
    return tl.cast(tile, tl.int64) * (PLAN.rows * PLAN.c), words


@triton.jit
def load_tile(words: tl.tensor, tile: tl.tensor, sentences: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    start, rows = _tile(tile, sentences, PLAN)
    return load(words + start, rows, PLAN.c, PLAN.c, PLAN.rows, PLAN.columns).to(tl.float32)


@triton.jit
def store_tile(words: tl.tensor, tile: tl.tensor, sentences: tl.tensor, x: tl.tensor, PLAN: tl.constexpr) -> None:
    start, rows = _tile(tile, sentences, PLAN)
    offsets, inside = _window(rows, PLAN.c, PLAN.c, PLAN.rows, PLAN.columns)
    tl.store(words + start + offsets, x, inside)


@triton.jit
def load_keep(keep: tl.tensor, tile: tl.tensor, count: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Stochastic depth's factor for each word: 1 beyond the first `count` sentences."""
    sentence = tile * PLAN.sentences + tl.arange(0, PLAN.rows) // WORDS
    return tl.load(keep + sentence, sentence < count, 1.0).to(tl.float32)[:, None]


@triton.jit
def standardize(x: tl.tensor, eps: tl.tensor, tile: tl.tensor, sentences: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    """LayerNorm without weights, and 1 / deviation. Padding stays zero, even if `eps` is."""
    _, rows = _tile(tile, sentences, PLAN)
    x = tl.where(tl.arange(0, PLAN.columns)[None, :] < PLAN.c, x - tl.sum(x, 1)[:, None] / PLAN.c, 0.0)
    variance = tl.where(tl.arange(0, PLAN.rows) < rows, tl.sum(x * x, 1) / PLAN.c + eps, 1.0)
    scale = tl.rsqrt(variance)[:, None]
    return x * scale, scale


@triton.jit
def affine(unit: tl.tensor, weight: tl.tensor, bias: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The rest of LayerNorm, ready to be multiplied."""
    return (unit * load_row(weight, PLAN.c, PLAN.columns) + load_row(bias, PLAN.c, PLAN.columns)).to(PLAN.dtype)


@triton.jit
def widen(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, first: int, count: int, COUNT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """`count` outputs of qkv or fc1, from `first` on."""
    part = load(weight + first * PLAN.c, count, PLAN.c, PLAN.c, COUNT, PLAN.columns)
    return dot(x, tl.trans(part), None, PLAN) + load_row(bias + first, count, COUNT)


@triton.jit
def by_sentence(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.reshape(x.to(PLAN.dtype), (PLAN.sentences, WORDS, PLAN.head_columns))


@triton.jit
def by_word(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (PLAN.rows, PLAN.head_columns))


@triton.jit
def transposed(x: tl.tensor) -> tl.tensor:
    return tl.permute(x, (0, 2, 1))


@triton.jit
def head_part(x: tl.tensor, weights: tl.tuple, first: int, PLAN: tl.constexpr) -> tl.tensor:
    """One head's queries, keys or values, which start at output `first` of qkv."""
    return by_sentence(widen(x, weights.qkv_weight, weights.qkv_bias, first, PLAN.head, PLAN.head_columns, PLAN), PLAN)


@triton.jit
def attention_weights(q: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    scores = dot(q, transposed(k), None, PLAN)
    shares = tl.exp2((scores - tl.max(scores, 2)[:, :, None]) * (PLAN.scale * 1.4426950408889634))
    return shares * (1 / tl.sum(shares, 2))[:, :, None]


@triton.jit
def gelu(x: tl.tensor) -> tl.tuple:
    """GELU and its slope, from one exponential. The normal distribution is Abramowitz and Stegun's 26.2.17."""
    density = 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = tl.where(x < 0, tail, 1 - tail)  # within 7.5e-8
    return x * below, below + x * density
