"""Taking a net elsewhere: features, trunks for other models, and exported files."""
