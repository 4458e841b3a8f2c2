"""Study designs."""
