"""What follows from cutting a risk or a marker at a threshold. High is at or above it."""
