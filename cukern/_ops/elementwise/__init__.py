"""Elementwise operators: one table, one engine and one kernel."""
