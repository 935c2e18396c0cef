"""What a model predicts, and how that is trained, scored and exported."""
