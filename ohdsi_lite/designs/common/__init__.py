"""What several designs share."""
