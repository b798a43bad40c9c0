"""`apply`: making callers and grants match a file."""
