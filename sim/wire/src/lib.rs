//! Messages between the preloaded library and the fabric.
