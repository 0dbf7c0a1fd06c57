//! Preloaded library that notices hopeless waits for gilboa run --check.
