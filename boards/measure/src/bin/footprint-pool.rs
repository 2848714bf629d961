//! The smallest program that allocates from a fixed pool, and frees through an owner and a pointer.

#![no_std]
#![no_main]

use core::hint::black_box;

use framewright::arena::{FixedPool, Pooled};

static POOL: FixedPool<[u32; 3], 16> = FixedPool::new();

measure::footprint!(main {
    drop(black_box(POOL.alloc(black_box([0; 3]))));
    if let Ok(owner) = POOL.alloc(black_box([0; 3])) {
        // SAFETY: the pointer is not used again.
        black_box(unsafe { POOL.free_raw(black_box(Pooled::into_raw(owner))) }.is_ok());
    }
});
