"""The routes for calibrating, decoding and sessions."""
