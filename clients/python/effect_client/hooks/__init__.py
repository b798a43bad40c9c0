"""Sending the requests of existing code through the gateway, with keys from the key context."""
