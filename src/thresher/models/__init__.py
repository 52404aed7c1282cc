"""Model shapes, read from config.json. No torch."""
