"""Clinical scores from arrays: nuclei, their DAB levels, H-score, Allred, Ki67, and probes."""
