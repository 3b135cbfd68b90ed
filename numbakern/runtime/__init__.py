"""Arrays, dispatch, compilation and launching. Knows nothing of the kernel families."""
