"""Evaluating, scoring, probing and comparing stains that are in files."""
