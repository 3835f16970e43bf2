"""Minimax rules: a Bayes rule, and a last step that lowers the worst risk of each parameter in turn."""
