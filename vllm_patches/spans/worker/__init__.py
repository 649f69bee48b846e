"""Worker processes: the rows of a batch, calibration and the self-check."""
