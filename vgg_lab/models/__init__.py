"""Layer specs and the models built from them."""
