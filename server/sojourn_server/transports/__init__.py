"""The ways in to the API. A transport only translates."""
