"""The model card's connectome model: its network, and the tuned paths that serve it."""
