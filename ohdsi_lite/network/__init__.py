"""One study at many sites: packages, exports and pooling."""
