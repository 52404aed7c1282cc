"""The attention backend that a server runs."""
