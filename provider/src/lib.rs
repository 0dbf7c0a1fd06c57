//! User-space driver for Mellanox Tavor, Arbel and ConnectX-1/2/3 InfiniBand cards.
