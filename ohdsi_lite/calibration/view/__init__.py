"""What the controls say, as pages and plots."""
