//! The shared libraries that the command carries, and the cache that they are unpacked into.
