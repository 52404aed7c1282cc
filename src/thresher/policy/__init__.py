"""What to skip: the rules, the calibration document and where it is stored. No torch."""
