"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from numbakern.runtime.language import f32, helper, i64, to_float, u32, u64
from numbakern.runtime.unrolling import unroll


@helper
def philox(seed: i64, offset: i64, lane: i64, draw: i64) -> tuple[u32, u32, u32, u32]:
    """Four random words. The key is `seed`; the counter is `offset`, then `lane` and `draw`."""
    key0, key1 = u32(seed), u32(seed >> 32)
    c0, c1, c2, c3 = u32(offset), u32(offset >> 32), u32(lane), u32(draw)
    for _ in unroll(10):
        first, second = u64(c0) * u64(0xD2511F53), u64(c2) * u64(0xCD9E8D57)
        high0, high1 = u32(first >> u64(32)), u32(second >> u64(32))
        c0, c1, c2, c3 = u32(high1 ^ c1 ^ key0), u32(second), u32(high0 ^ c3 ^ key1), u32(first)
        key0, key1 = u32(key0 + 0x9E3779B9), u32(key1 + 0xBB67AE85)
    return c0, c1, c2, c3


@helper
def uniforms(seed: i64, offset: i64, lane: i64, draw: i64, span: f32) -> tuple[f32, f32, f32, f32]:
    """Four 24-bit uniforms in [0, span): one for each level of a draw."""
    a, b, c, d = philox(seed, offset, lane, draw)
    step = span * f32(2.0**-24)
    return (
        to_float(a >> 8) * step,
        to_float(b >> 8) * step,
        to_float(c >> 8) * step,
        to_float(d >> 8) * step,
    )
