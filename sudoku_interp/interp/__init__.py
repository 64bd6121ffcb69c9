"""The probes, and the diagnosis that is built from them."""
