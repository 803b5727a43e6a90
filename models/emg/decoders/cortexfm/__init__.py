"""The model card's decoder: its network, and the tuned paths that serve it."""
