"""Skip-softmax attention: screen, list, attend."""
