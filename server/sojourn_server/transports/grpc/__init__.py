"""gRPC: the port, statuses, health, reflection, and calls between nodes."""
