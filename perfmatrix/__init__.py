"""Performance CI for JAX training.

The public interface is the command line, the manifest and the JSON documents. In Python only
`__version__` is public; every module may change between releases.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"
