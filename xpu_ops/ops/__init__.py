"""Private: one module for each op. The package's top level exports their public names."""
