"""The storage protocol and its back ends."""
