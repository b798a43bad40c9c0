"""A LangGraph worker crashes and resumes. Effects are counted in the tool's own database."""
