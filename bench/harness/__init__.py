"""What every benchmark shares: cases, timers, options and the memory limit."""
