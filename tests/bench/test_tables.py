from bench.linear import by_tokens
from bench.linear import tables as linear_tables
from bench.sampling import tables as sampling_tables


def test_a_summary_sets_each_case_against_its_own_baseline():
    def result(us, **peers):
        return {"us": us, "peers": peers}

    summary = sampling_tables.summary(
        {
            ("top_p=0.9", 1): result(2, usual=32, tuned=4),
            ("top_p=0.9", 16): result(10, usual=80),
            ("top_p=0.9, sorted", 16): result(30),
            ("top_p=0.9, real", 1): result(3),
            ("top_p=0.9, random like real", 1): result(6),
        }
    )
    assert "| Speed-up: - top-p | 4.00 | 2.00 | 8.00 |" in summary
    assert "over the usual code | 11.31 | 8.00 | 16.00 |" in summary
    assert "sorted over random rows | 3.00 |" in summary
    assert "real over random rows | 0.50 |" in summary
    assert "constant" not in summary


def test_a_linear_report_keeps_types_shapes_and_batches_apart():
    def result(us, peer_us):
        return {"us": us, "peer_us": peer_us, "gb_per_s": 100 / us, "limit_us": 1}

    results = {
        ("q4_k", 1): result(2, 4),
        ("q6_k", 1): result(1, 8),
        ("q4_k", 16): result(10, 30),
        ("q4_k, 4096x4096", 1): result(1, 50),
        ("q4_0", 1): result(4, None),
    }
    assert linear_tables.summary(results).splitlines()[2:] == [
        "| Speed-up: eight types, batch 1 | 4.00 | 2.00 | 8.00 |",
        "| Speed-up: eight types, batch 16 | 3.00 | 3.00 | 3.00 |",
        "| GB/s of the other quantized types over Q4_K's (IQ3_XXS: IQ3_S's), batch 1 "
        "| 0.50 | 0.50 | 0.50 |",
    ]
    assert linear_tables.VIEWS["types"](results).splitlines()[2:] == [
        "| q4_k | 1.0 | 50 | 2.0 (2.00x) | 10.0 (3.00x) |",
        "| q6_k | 1.0 | 100 | 1.0 (8.00x) |  |",
        "| q4_0 | 1.0 | 25 | 4.0 |  |",
    ]
    assert linear_tables.VIEWS["shapes"](results).splitlines()[2:] == [
        "| q4_k, 4096x4096 | 1.0 | 100 | 1.0 (50.00x) |"
    ]


def test_batches_are_set_against_each_peer_and_the_next_even_count():
    def result(us, **peers):
        return {"us": us, "peers": {f"{name} 1.0": time for name, time in peers.items()}}

    results = {
        ("q4_0, bfloat16", 33): result(9, Humming=100),
        ("q4_0, bfloat16", 64): result(10, Humming=5, Marlin=30),
        ("q4_0, 8x8, bfloat16", 64): result(1, Humming=8),
        ("q6_k, 8x8, bfloat16", 64): result(1.5),
    }
    summary = by_tokens.summary(results)
    assert "| Speed-up over Humming, 32 to 128 tokens | 2.00 | 0.50 | 8.00 |" in summary
    assert "Marlin, 32 tokens and more | 3.00 |" in summary
    assert "the next power of two | 0.90 |" in summary
    assert "| Time of Q6_K over Q4_0's | 1.50 |" in by_tokens.against_q4_0(results)
    assert "| q4_0, 16384x5120 | Marlin |  | 30.0 |" in by_tokens.times(results)
