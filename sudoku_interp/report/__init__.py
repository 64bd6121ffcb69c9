"""`localise`, and what it shows: the sentences, the page and the explorer."""
