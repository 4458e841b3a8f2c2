"""The reports on pooled evidence."""
