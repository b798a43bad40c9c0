"""Runs."""

from gateway.web.api.routing import make_router

router = make_router("runs")
