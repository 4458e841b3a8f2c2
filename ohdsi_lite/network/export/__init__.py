"""What may leave a site, and how it is protected."""
