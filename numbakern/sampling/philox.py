"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import f32, i64, u32, u64

_ROUNDS = 10
_MULTIPLIER_0, _MULTIPLIER_1 = 0xD2511F53, 0xCD9E8D57
_KEY_STEP_0, _KEY_STEP_1 = 0x9E3779B9, 0xBB67AE85
#: One uniform for each pick of a draw: the split, the tile, the group and the token.
Uniforms = tuple[f32, f32, f32, f32]


@nl.device_function
def philox(seed: i64, offset: i64, stream: i64, draw: i64) -> tuple[u32, u32, u32, u32]:
    """Four random words. The key is `seed`; the counter is `offset`, then `stream` and `draw`."""
    key0, key1 = u32(seed), u32(seed >> 32)
    c0, c1, c2, c3 = u32(offset), u32(offset >> 32), u32(stream), u32(draw)
    for _ in nl.unroll(_ROUNDS):
        first, second = u64(c0) * u64(_MULTIPLIER_0), u64(c2) * u64(_MULTIPLIER_1)
        high0, high1 = u32(first >> u64(32)), u32(second >> u64(32))
        c0, c1, c2, c3 = u32(high1 ^ c1 ^ key0), u32(second), u32(high0 ^ c3 ^ key1), u32(first)
        key0, key1 = u32(key0 + _KEY_STEP_0), u32(key1 + _KEY_STEP_1)
    return c0, c1, c2, c3


@nl.device_function
def _uniform(word: u32) -> f32:
    """Never 0, which would pick a first entry however little it weighs."""
    return nl.at_least(nl.to_float(word >> 8) * f32(2.0**-24), f32(2.0**-25))


@nl.device_function
def uniforms(seed: i64, offset: i64, stream: i64, draw: i64) -> Uniforms:
    """Four 24-bit uniforms in (0, 1)."""
    a, b, c, d = philox(seed, offset, stream, draw)
    return _uniform(a), _uniform(b), _uniform(c), _uniform(d)
