"""Versioned, atomic files, and the shipped models. Needs no torch."""
