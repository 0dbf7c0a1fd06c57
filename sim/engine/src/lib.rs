//! The simulated cards and the fabric between them, free of I/O.
