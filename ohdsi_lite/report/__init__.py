"""A toolkit for pages, figures and words, with no subject of its own."""
