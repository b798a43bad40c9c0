"""Calling an MCP server, over HTTP or stdio."""
