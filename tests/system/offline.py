"""The start of a script that must not use the network: its first attempt ends the process."""

FORBID_NETWORK = """
import os, socket, sys

def forbid(event, arguments):
    is_remote = event == "socket.connect" and arguments[0].family != socket.AF_UNIX
    if is_remote or event == "socket.getaddrinfo":
        print("it has tried the network:", arguments, file=sys.stderr, flush=True)
        os._exit(9)

sys.addaudithook(forbid)
"""
