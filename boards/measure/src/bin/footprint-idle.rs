//! What a program costs that does nothing at all, which is not charged to the fixed pool.

#![no_std]
#![no_main]

measure::footprint!(main {});
