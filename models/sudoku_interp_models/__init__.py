"""The trained models of sudoku-interp that its own wheel does not hold. It finds them here."""
