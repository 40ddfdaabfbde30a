"""What each RPC does, with no transport in it.

Each module has a class for one area, with a method for each RPC, named after it. A method takes
the actor and the request, and for a stream of requests the rest of them. It returns its response,
or yields each of them.
"""
