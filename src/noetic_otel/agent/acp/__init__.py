"""Agent Client Protocol agents as steps. Only ``link`` and ``client`` import the SDK."""
