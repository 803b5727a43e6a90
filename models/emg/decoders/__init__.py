"""The three decoders, and loading them."""
