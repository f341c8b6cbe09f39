"""A process at its limit of open files."""

import resource
from contextlib import contextmanager


@contextmanager
def no_descriptors():
    """Those that are open stay usable. The standard streams take up all that the limit leaves."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
