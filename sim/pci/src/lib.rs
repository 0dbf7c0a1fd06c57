//! The simulated cards as PCI devices behind their firmware interface.
