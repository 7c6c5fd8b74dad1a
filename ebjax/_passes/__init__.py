"""The sum and the map over units, on NumPy or XLA, in memory, on disk or on devices."""
