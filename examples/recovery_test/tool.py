"""A CRM that books callbacks: through the gateway, and directly for the controls."""

import os
from typing import Annotated

from fastapi import Depends, FastAPI, Header
from pydantic import BaseModel
from sqlalchemy import Column, Connection, Integer, MetaData, Table, Text, create_engine
from sqlalchemy.dialects.sqlite import insert

from effect_client.receiver import Receiver, define_table
from effect_client.receiver.fastapi import Effects

metadata = MetaData()
callbacks = Table(
    "callbacks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("claim", Text),  # not unique, so that a duplicate shows
    Column("note", Text),
    Column("direct_key", Text, unique=True),
)
define_table(metadata)


class Callback(BaseModel):
    claim: str
    note: str


def build() -> FastAPI:
    engine, app = create_engine(os.environ["CRM_DATABASE_URL"]), FastAPI()
    metadata.create_all(engine)
    effects = Effects(app, Receiver(os.environ["EFFECT_GATEWAY_URL"], "crm"), engine)

    @app.post("/callbacks", status_code=201)
    def book(callback: Callback, db: Annotated[Connection, Depends(effects)]) -> dict[str, int]:
        added = insert(callbacks).values(**callback.model_dump()).returning(callbacks.c.id)
        return {"id": db.execute(added).scalar_one()}

    @app.post("/direct/callbacks", status_code=201)
    def book_directly(callback: Callback, idempotency_key: Annotated[str, Header()]) -> None:
        """As a careful API would: one row for each key that it remembers."""
        added = insert(callbacks).values(**callback.model_dump(), direct_key=idempotency_key)
        with engine.begin() as db:
            db.execute(added.on_conflict_do_nothing())

    return app
