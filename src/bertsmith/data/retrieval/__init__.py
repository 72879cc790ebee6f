"""Documents to search, and which of them answer which queries."""
