"""HTTP: the port for browsers and curl. It is imported only where the config asks for it."""
