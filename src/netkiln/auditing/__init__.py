"""The statistics and faults of a data set."""
