"""A network bound to its data, a backend and the MPI ranks that share them."""
