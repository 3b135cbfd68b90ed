"""The code that numbakern is timed against, and the times recorded for it."""
