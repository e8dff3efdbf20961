"""What the controller, the kubelet plugin and the MPS supervisor share."""

__version__ = "0.1.0"
