"""Measures noetic-otel beside DBOS, LangGraph and Pydantic AI. `make bench` runs it."""
