"""The serving backend with a recorder in it, and the engine that calibration drives it by."""
