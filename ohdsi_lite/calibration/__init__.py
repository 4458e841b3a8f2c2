"""Sets of controls, and the calibration of estimates by them."""
