"""Where attention runs."""
