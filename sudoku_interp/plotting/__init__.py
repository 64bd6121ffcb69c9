"""Boards, heat maps and the style of figures, from plain arrays. Nothing here knows a result."""
