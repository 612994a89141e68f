"""Private utilities that depend on no other part of jaxsr."""
