"""`Model`: class names, a view, a backbone, a method and a ledger; and its saved form."""
