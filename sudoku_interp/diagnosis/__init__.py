"""`localise` and its report, the hypotheses, and model editing."""
