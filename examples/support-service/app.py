"""A support agent for many users, on FastAPI and the OpenAI Agents SDK. It has no code for Outgate.

Run it with: opentelemetry-instrument uvicorn app:app --host 0.0.0.0 --port 8080
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from fastapi import FastAPI
from pydantic import BaseModel

set_default_openai_api("chat_completions")
set_tracing_disabled(True)

helpdesk_url = os.environ.get("HELPDESK_URL", "https://helpdesk.example.com")
helpdesk = httpx2.AsyncClient(base_url=helpdesk_url, timeout=60)
tickets = MCPServerStreamableHttp(
    {"url": f"{helpdesk_url}/mcp"}, cache_tools_list=True, client_session_timeout_seconds=60
)


@function_tool
async def get_customer(customer_id: str) -> str:
    """Return a customer's record."""
    return (await helpdesk.get(f"/customers/{customer_id}")).text


@function_tool
async def send_mail(to: str, text: str) -> str:
    """Send an email."""
    return (await helpdesk.post("/mail", json={"to": to, "text": text})).text


agent = Agent(
    name="Support",
    instructions="Read the customer's ticket, and send the answer to the address in their record.",
    tools=[get_customer, send_mail],
    mcp_servers=[tickets],
)


@asynccontextmanager
async def connect_tickets(_: FastAPI) -> AsyncIterator[None]:
    async with tickets:
        yield


app = FastAPI(lifespan=connect_tickets)


class ChatRequest(BaseModel):
    conversation: str
    message: str


@app.post("/chat")
async def answer_message(request: ChatRequest) -> dict[str, str]:
    return {"answer": (await Runner.run(agent, request.message)).final_output}
