"""A call's fixed cost: eager calls on tiny arrays, in units of torch's own `linear`.

This folder uses only numbakern's public names, so it can time any release.
"""
