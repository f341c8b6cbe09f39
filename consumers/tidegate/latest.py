"""A table of bounded size."""


def keep_latest[K, V](table: dict[K, V], key: K, value: V, most: int) -> None:
    """Stores the value as the newest entry. Beyond `most` entries, the oldest goes."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]
