"""Converting other libraries' weights."""
