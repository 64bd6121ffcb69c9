"""Many trainings or probes, on this machine or on a Ray cluster."""
