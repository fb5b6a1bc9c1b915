"""Pure jaxpr passes: partitioning, constant hoisting, DCE and rematerialization."""
