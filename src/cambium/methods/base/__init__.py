"""What the methods share: `Method`, one base class for each family, and the registry."""
