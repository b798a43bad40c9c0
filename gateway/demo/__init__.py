"""A tour of the gateway in front of a small CRM."""
