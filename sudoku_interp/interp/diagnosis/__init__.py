"""`localise`: the three probes on one model, and what they add up to."""
