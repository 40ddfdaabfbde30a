"""Serves `read` over MCP on stdio."""

from mcp.server.mcpserver import MCPServer

from benchmarks.abuse.tools import read

server = MCPServer("abuse")
server.add_tool(read, structured_output=False)
server.run()
