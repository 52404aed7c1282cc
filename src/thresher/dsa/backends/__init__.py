"""DSA's kernels, by the language they are written in."""
