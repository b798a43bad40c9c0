"""What a stored request means, under the terms that its effect was accepted with."""

from gateway.model.effect import Terms
from gateway.model.messages import Request
from gateway.model.request import paths, routes
from gateway.model.request.content import LazyContent


def stored_content(request: Request, terms: Terms) -> LazyContent:
    route = routes.route(terms.match) if terms.match else None
    parameters = route.match(request.method, paths.segments(request.path)) if route else None
    return LazyContent(request, parameters or {}, form=terms.binding.form)
