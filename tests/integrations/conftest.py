import os

# Before either library is imported, so that neither calls home.
os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false")
