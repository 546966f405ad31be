"""The command line. It imports JAX only once there is work to do."""

from fnets._cli.main import main
