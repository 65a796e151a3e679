"""An agent on the OpenAI Agents SDK, with its default settings. The argument is the MCP server's URL."""

import asyncio
import sys

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp


async def main():
    async with MCPServerStreamableHttp({"url": sys.argv[1]}) as server:
        print((await Runner.run(Agent(name="support", mcp_servers=[server]), "Refund the orders.")).final_output)


asyncio.run(main())
