"""What the designs share that look at exposure by the day and draw matches."""
