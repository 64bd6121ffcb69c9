"""One file for each method, with its function, its result and its plot."""
