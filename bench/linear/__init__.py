"""The benchmarks of quantized products, and of quantizing."""
