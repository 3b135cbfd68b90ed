"""The Python side of a call: arrays, devices and streams, checks, call plans and launching."""
