"""Train a small model on a known half of some photos, and measure the audit on it."""
