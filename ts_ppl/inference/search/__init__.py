"""The search for modes: where it starts, two local optimisers, and the rounds that combine them."""
