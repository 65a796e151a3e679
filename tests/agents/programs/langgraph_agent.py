"""An agent on LangGraph and its MCP adapter, with their default settings. The argument is the MCP server's URL."""

import asyncio
import sys

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient


async def main():
    tools = await MultiServerMCPClient({"shop": {"transport": "streamable_http", "url": sys.argv[1]}}).get_tools()
    state = await create_agent("openai:gpt-4.1", tools).ainvoke({"messages": "Refund the orders."})
    print(state["messages"][-1].content)


asyncio.run(main())
