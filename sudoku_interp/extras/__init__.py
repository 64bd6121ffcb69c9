"""Further tools: features, model comparison, QK and OV tables, weight edits, planted models."""
