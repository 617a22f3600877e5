import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from sqlalchemy.ext.asyncio import AsyncSession

from fastapi_shop import jobs
from fastapi_shop.db import engine, sessions
from fastapi_shop.models import Order
from taskq_sa import AsyncClient, Worker
from taskq_sa.web import AdminUI


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncClient]]:
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.dispose)
        client = await stack.enter_async_context(AsyncClient(engine))
        if os.environ.get("EMBEDDED_WORKER"):
            await stack.enter_async_context(Worker(engine, jobs))
        yield {"taskq": client}


async def get_session() -> AsyncIterator[AsyncSession]:
    async with sessions() as session:
        yield session


app = FastAPI(lifespan=lifespan)
if password := os.environ.get("ADMIN_PASSWORD"):
    app.mount("/admin/jobs", AdminUI(engine, password=password).asgi)

Session = Annotated[AsyncSession, Depends(get_session)]


@app.post("/orders")
async def place_order(email: str, session: Session, request: Request) -> dict[str, object]:
    order = Order(email=email)
    session.add(order)
    await session.flush()
    handle = await request.state.taskq.enqueue(jobs.send_receipt.job(order.id), tx=session)
    if "@" not in email:
        raise HTTPException(400)  # Rolls back the order and its job.
    await session.commit()
    return {"order": order.id, "job": handle.id}
