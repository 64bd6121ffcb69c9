"""Boards, figures, circuitsvis widgets and the HTML report."""
