//! Hosts the fabric and plays the kernel for preloaded programs.
