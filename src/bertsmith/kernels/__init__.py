"""Fast arithmetic that knows no model."""
