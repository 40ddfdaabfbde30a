"""The protocols of chat front ends, as a client of the API that has only the page's token."""
