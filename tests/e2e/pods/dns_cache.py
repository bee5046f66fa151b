"""Runs in a pod: the cluster's DNS, with every answer kept for 30 s as kubeadm's is."""

import re
import socket
import time
from pathlib import Path

if __name__ == "__main__":
    upstream = re.findall(r"nameserver (\S+)", Path("/etc/resolv.conf").read_text())[0], 53
    server, known = socket.socket(type=socket.SOCK_DGRAM), {}
    server.bind(("", 5353))
    while True:
        packet, client = server.recvfrom(4096)
        number, question = packet[:2], packet[2:]
        if time.monotonic() > known.get(question, [0])[0]:
            with socket.socket(type=socket.SOCK_DGRAM) as asking:
                asking.sendto(packet, upstream)
                known[question] = time.monotonic() + 30, asking.recv(4096)[2:]
        server.sendto(number + known[question][1], client)
