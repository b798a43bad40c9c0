"""The console at /console."""

from fastapi import FastAPI


def mount(api: FastAPI) -> None:
    pass
