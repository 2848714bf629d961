//! Memory for the tests to make heaps of, and the requests that they all make.

use std::alloc::{Layout, alloc, dealloc};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use framewright::arena::Arena;
#[cfg(test)]
use proptest::{prelude::Rng, test_runner::RngAlgorithm, test_runner::TestRng};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

/// Page-aligned bytes, all set to [`Ram::CANARY`].
pub struct Ram(NonNull<u8>, Layout);

impl Ram {
    pub const CANARY: u8 = 0xa7;

    pub fn new(size: usize) -> Self {
        let layout = aligned(size, 4096);
        // SAFETY: no test asks for zero bytes.
        unsafe {
            let start = NonNull::new(alloc(layout)).unwrap();
            start.write_bytes(Self::CANARY, size);
            Self(start, layout)
        }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.0
    }

    pub fn bytes(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the allocation is ours.
        unsafe { NonNull::slice_from_raw_parts(self.0.cast(), self.1.size()).as_mut() }
    }

    pub fn arena(&mut self) -> Arena<'_> {
        Arena::new(self.bytes()).unwrap()
    }

    pub fn leak(self) -> &'static mut [MaybeUninit<u8>] {
        Box::leak(Box::new(self)).bytes()
    }
}

impl Drop for Ram {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it so.
        unsafe { dealloc(self.0.as_ptr(), self.1) };
    }
}

/// Seeded numbers, the same on every target. The fuzzer, which has the rest of this file, has no use for them.
#[cfg(test)]
pub struct Dice(TestRng);

#[cfg(test)]
impl Dice {
    pub fn new(seed: u8) -> Self {
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }
}

pub fn aligned(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

pub fn bytes(size: usize) -> Layout {
    aligned(size, 1)
}

#[track_caller]
pub fn take(arena: &mut Arena<'_>, size: usize) -> NonNull<u8> {
    arena.alloc(bytes(size)).unwrap().cast()
}

/// Allocates blocks of `size` until one is refused.
pub fn exhaust(arena: &mut Arena<'_>, size: usize) -> Vec<NonNull<u8>> {
    std::iter::from_fn(|| arena.alloc(bytes(size)).ok().map(NonNull::cast)).collect()
}

/// Frees a block that the test does not use again.
#[track_caller]
pub fn give(arena: &mut Arena<'_>, block: NonNull<u8>, size: usize) {
    // SAFETY: see above.
    unsafe { arena.free(block, bytes(size)) }.unwrap();
}

/// Fills memory that the test owns with a pattern that depends on `seed` and on the position.
pub fn paint(block: NonNull<u8>, len: usize, seed: usize) {
    // SAFETY: see above.
    (0..len).for_each(|index| unsafe { block.add(index).write(pattern(seed, index)) });
}

/// Whether memory that the test painted is unchanged.
pub fn is_painted(block: NonNull<u8>, len: usize, seed: usize) -> bool {
    // SAFETY: see above.
    (0..len).all(|index| unsafe { block.add(index).read() } == pattern(seed, index))
}

fn pattern(seed: usize, index: usize) -> u8 {
    (seed * 29 + index + index / 256) as u8
}

pub fn offset(pointer: NonNull<u8>, bytes: isize) -> NonNull<u8> {
    NonNull::new(pointer.as_ptr().wrapping_offset(bytes)).unwrap()
}
