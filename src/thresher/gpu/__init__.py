"""What all GPU kernels share: compiling, launching and asking about the device."""
