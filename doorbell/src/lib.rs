//! Memory shared with the card: UAR, BlueFlame, doorbell records, rings and barriers.
