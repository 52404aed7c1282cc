"""Reads a user's prompts: `rows` knows the file formats, and `schemas` what a record may hold."""
