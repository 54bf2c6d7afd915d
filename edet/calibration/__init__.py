"""What is fitted to a trained model on held-out images: unknown thresholds, a score map and box intervals."""
