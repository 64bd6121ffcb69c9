"""Circuits of nodes, paths and edges, and the subspaces that carry a variable."""
