"""Ideas that methods share."""
