"""Adopting a table that has a past: what a claim amounts to, and releases made before the gate."""
