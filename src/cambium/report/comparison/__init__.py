"""Many runs side by side: one page, with its tables and figures as files."""
