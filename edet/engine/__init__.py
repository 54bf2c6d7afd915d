"""Training, evaluation and run folders, for every model alike."""
