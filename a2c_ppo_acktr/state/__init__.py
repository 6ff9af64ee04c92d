"""Saves and restores the state of live objects: environments, plug-ins, callbacks and policies.

``nodes`` describes one value as JSON data, and ``rebuild`` makes it again. ``table`` describes all
that some objects hold, with a row for each object in it. A ``Snapshot`` takes a table at the start,
saves the rows that have changed since, restores them, and checks the result with another table.

Worker processes use this package, so nothing here imports torch until it meets a tensor.
"""
