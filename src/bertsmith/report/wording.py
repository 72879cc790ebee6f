from bertsmith.report.verdict import LINEAR_PROBE, lexical_meaning, lexical_name, scored_rows

__all__ = ["LINEAR_PROBE", "lexical_meaning", "lexical_name", "scored_rows"]
