//! The lab suite, its runner and its report.
