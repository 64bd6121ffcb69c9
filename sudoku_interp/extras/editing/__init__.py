"""`repair`: fitting one edit of the weights to what a model already does in Naked Singles."""
