"""gRPC: handlers, access, health and reflection. Translation only."""
