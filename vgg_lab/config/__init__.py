"""The typed settings of each command. Their defaults are the YAML files in conf/.

The docstring below a key is its entry in docs/config.md, which `make docs` writes.

Nothing here imports torch, so that a mistake in the settings is reported at once.
"""
