"""Recipes, optimisers and resumable runs."""
