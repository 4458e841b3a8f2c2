"""Developing a Cox model."""
