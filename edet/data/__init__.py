"""Data sets: one reader per format, all giving the same records; then transforms and batching."""
