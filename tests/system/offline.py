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

# The same, but it lets a script reach the test's own servers.
ONLY_LOOPBACK = """
import os, socket, sys

def forbid(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        print("it has tried the network:", arguments, file=sys.stderr, flush=True)
        os._exit(9)

for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]
socket.getfqdn = lambda name="": "localhost"  # smtplib would ask the DNS for this machine's name
socket.gethostname = lambda: "127.0.0.1"
sys.addaudithook(forbid)
"""
