"""Makes a Model FP16 or INT8, and judges whether its answers hold."""
