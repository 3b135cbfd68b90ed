"""The benchmark of mixture-of-experts layers."""
