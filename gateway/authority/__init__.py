"""Credentials, grants and policy."""
