"""Python source that makes a process act as if it ran on a cluster's host or file system."""

# Lustre mounted without `flock`.
NO_LOCKS = """
import errno, fcntl
def refuse(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = fcntl.lockf = refuse
"""


def on_host(name, lease_seconds=30.0):
    """Another host of a file system whose locks hold only within each host, as with Lustre's `localflock`."""
    return f"""
import fcntl, socket
from wholestep._base import locks
socket.gethostname = lambda: {name!r}
fcntl.flock = lambda *arguments: None
locks.LEASE_SECONDS, locks._RENEWAL_SECONDS = {lease_seconds}, 0.05
"""
