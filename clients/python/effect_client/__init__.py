"""Effect Gateway's library for agents, tool authors and auditors."""
