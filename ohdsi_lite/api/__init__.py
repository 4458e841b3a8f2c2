"""What `import ohdsi_lite` offers: the workflows, with results that can show themselves."""
