"""Backend choice, the fallback chain and call records. Nothing here knows any op."""
