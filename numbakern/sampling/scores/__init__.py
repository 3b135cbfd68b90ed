"""A draw that also describes its row: log-probabilities, ranks, the first tokens, and verdicts.

| Module | Has |
|---|---|
| `api`, `softcap_sampler` | The public functions |
| `scorer` | The algorithm, written once against `steps` |
| `cpu`, `cuda` | Its kernels and launches, and the entropy's |
| `summary`, `entropy` | What it leaves for other kernels, and one use of that |
"""
