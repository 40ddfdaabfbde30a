"""Serves `add` over MCP on stdio."""

from mcp.server.mcpserver import MCPServer

from benchmarks.tool import add

server = MCPServer("bench")
server.add_tool(add)
server.run()
