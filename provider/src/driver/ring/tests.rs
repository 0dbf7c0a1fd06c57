//! The rings, against plain memory.
