"""Strategus analysis specifications, which are only translated into study files."""
