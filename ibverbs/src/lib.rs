//! The public structs of libibverbs, and a client that loads it at run time.
