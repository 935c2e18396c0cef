"""Test protocols, fusion of views and models, and the metrics that come of them."""
