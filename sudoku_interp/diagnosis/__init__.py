"""The steps of `localise`, and the numbers that they record."""
