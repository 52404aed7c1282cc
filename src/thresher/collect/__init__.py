"""Measures operators, and writes the tables that capacity planners read."""
