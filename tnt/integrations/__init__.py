"""Bridges to other libraries. Each is imported by name, since it needs that library."""
