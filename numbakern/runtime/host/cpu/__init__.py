"""Calls that run on the CPU, and the threads that they share."""
