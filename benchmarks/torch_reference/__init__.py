"""The PyTorch implementations that jaxsr is timed against. They do not import jaxsr."""
