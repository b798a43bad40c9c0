"""Showing a request to people, in the console or in a chat, without what `[console]` masks."""
