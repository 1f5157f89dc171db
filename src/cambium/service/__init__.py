"""A classifier in service: updates and their reports, evaluation, merging, import and export."""
