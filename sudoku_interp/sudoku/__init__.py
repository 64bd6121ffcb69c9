"""Grids, houses, rules, symmetries and notations. Needs numpy only."""
