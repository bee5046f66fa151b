"""This module reserves a port on loopback, so that a process keeps it across restarts."""

import socket

HOST = "127.0.0.1"


def reserve_port(port: int = 0) -> socket.socket:
    """Returns a bound socket that refuses connections. Only a socket with SO_REUSEPORT can share its port."""
    with socket.create_server(
        (HOST, port)
    ) as probe:  # This fails if the port is in use, even with SO_REUSEPORT.
        port = probe.getsockname()[1]
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # SO_REUSEADDR lets the bind succeed while an earlier server's connections are in TIME_WAIT.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, port))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return holder
