"""The hooked transformer, its cache, generation and evaluation."""
