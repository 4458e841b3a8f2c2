"""Pooling the evidence of several sites. Nothing here sees a CDM or a person."""
