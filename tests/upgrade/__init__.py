"""What the last release stored, opened by this one."""
