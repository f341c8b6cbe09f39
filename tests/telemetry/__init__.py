"""Status, metrics, probes, spans, and the files in compose/."""
