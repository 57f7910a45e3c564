"""Gate scheduled retrains on their composed privacy spend."""
