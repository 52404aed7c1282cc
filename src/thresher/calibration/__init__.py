"""Calibration and evaluation, for any engine that can run a `Recorder`."""
