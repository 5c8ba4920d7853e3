"""Readers and writers of tables, one module for each format."""
