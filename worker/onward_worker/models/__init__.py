"""Model families, each written once over the dispatched operations."""
