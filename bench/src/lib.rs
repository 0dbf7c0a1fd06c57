//! Host cost per operation, measured on a passive card.
