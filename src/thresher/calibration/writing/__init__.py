"""The built-in texts: one module writes each kind."""
