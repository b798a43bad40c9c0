"""The MCP proxy at /mcp/{tool}."""
