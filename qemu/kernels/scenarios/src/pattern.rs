//! Allocations that are filled when made and checked when freed, so that an overlap shows.

use alloc::alloc::{Layout, alloc, dealloc, realloc};
use core::ptr::NonNull;
use core::slice;

use fastrand::Rng;
use framewright::{PhysAddr, Run};
use machine::{Machine, paging};

pub const FRAME: u64 = 4096;

/// The first word of each frame of a run, and the last word of the run.
fn stamped_words(run: &Run<Machine>) -> impl Iterator<Item = u64> + use<> {
    let (start, end) = (run.start().get(), run.range().end().get());
    (start..end).step_by(FRAME as usize).chain([end - 8])
}

fn word(address: u64) -> *mut u64 {
    paging::to_virt(PhysAddr::new(address))
}

/// A run whose frames hold their own addresses, mixed with a seed.
pub struct Stamped {
    pub run: Run<'static, Machine>,
    seed: u64,
}

impl Stamped {
    pub fn new(run: Run<'static, Machine>, seed: u64) -> Self {
        for address in stamped_words(&run) {
            // SAFETY: inside the run, which is owned and mapped.
            unsafe { word(address).write_volatile(address ^ seed) };
        }
        Self { run, seed }
    }
}

impl Drop for Stamped {
    fn drop(&mut self) {
        for address in stamped_words(&self.run) {
            // SAFETY: inside the run, which is owned and mapped.
            let found = unsafe { word(address).read_volatile() };
            assert_eq!(found, address ^ self.seed, "{address:#x} was overwritten");
        }
    }
}

/// A block of the global allocator, filled with one byte.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    fill: u8,
}

// SAFETY: a block owns its memory, and any CPU may free it.
unsafe impl Send for Block {}

impl Block {
    pub fn new(size: usize, align: usize, fill: u8) -> Option<Self> {
        let layout = Layout::from_size_align(size, align).unwrap();
        assert!(size > 0);
        // SAFETY: the size is not zero.
        let start = NonNull::new(core::hint::black_box(unsafe { alloc(layout) }))?;
        assert!(start.addr().get().is_multiple_of(align), "{start:?} is misaligned for {layout:?}");
        // SAFETY: just allocated.
        unsafe { start.write_bytes(fill, size) };
        Some(Self { start, layout, fill })
    }

    pub fn random(rng: &mut Rng) -> Self {
        let align = if rng.u8(..16) == 0 { 1 << rng.u8(..=13) } else { 8 };
        Self::new(random_size(rng), align, rng.u8(..)).expect("there is memory")
    }

    pub fn address(&self) -> usize {
        self.start.addr().get()
    }

    fn check(&self, length: usize) {
        // SAFETY: the first `length` bytes are allocated and were filled.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr(), length) };
        // SAFETY: any bytes make a valid word.
        let (head, words, tail) = unsafe { bytes.align_to::<u64>() };
        let intact = head.iter().chain(tail).all(|&byte| byte == self.fill)
            && words.iter().all(|&word| word == u64::from_ne_bytes([self.fill; 8]));
        assert!(intact, "{:?} of {:?} was overwritten", self.start, self.layout);
    }

    /// Resizes with `realloc`. If that refuses, the block is as it was.
    #[must_use]
    pub fn resize(&mut self, size: usize) -> bool {
        let layout = Layout::from_size_align(size, self.layout.align()).unwrap();
        assert!(size > 0);
        // SAFETY: the block is live, and the new size makes a valid layout that is not empty.
        let moved = unsafe { realloc(self.start.as_ptr(), self.layout, size) };
        let Some(start) = NonNull::new(core::hint::black_box(moved)) else { return false };
        assert!(start.addr().get().is_multiple_of(layout.align()), "{start:?} lost its alignment");
        let kept = size.min(self.layout.size());
        (self.start, self.layout) = (start, layout);
        self.check(kept);
        // SAFETY: the block now has `size` bytes.
        unsafe { start.write_bytes(self.fill, size) };
        true
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.check(self.layout.size());
        // SAFETY: allocated with this layout, and not used again.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// Mostly small, as in a kernel, but from every tier.
pub fn random_size(rng: &mut Rng) -> usize {
    match rng.u8(..200) {
        0 => rng.usize(16_000..300_000),
        1..20 => rng.usize(512..16_000),
        _ => rng.usize(1..512),
    }
}
