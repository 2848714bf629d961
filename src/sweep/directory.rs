//! Which addresses are slabs of this pool.
//!
//! A hash table chained through the slabs' headers. It reads only the pool's own memory, so any
//! word may be looked up, whatever other CPUs do with the frame that it points to. A small pool
//! keeps its buckets inline. If no frames can be had for more, the chains grow instead.

use core::cell::Cell;
use core::marker::PhantomData;
use core::ptr::NonNull;

use super::slab::{PoolHeader, PoolSlab};
use crate::frames::{Effort, Frames};
use crate::platform::Platform;

type ChainLink = Cell<Option<NonNull<PoolHeader>>>;

const INLINE: usize = 8;

pub(super) struct Directory<T, P> {
    inline: [ChainLink; INLINE],
    /// A power of two of buckets, in whole frames, used in place of the inline ones.
    table: Option<NonNull<[ChainLink]>>,
    len: usize,
    slabs: PhantomData<PoolSlab<T, P>>,
}

impl<T, P: Platform> Directory<T, P> {
    pub(super) const fn new() -> Self {
        Self {
            inline: [const { Cell::new(None) }; INLINE],
            table: None,
            len: 0,
            slabs: PhantomData,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn table_bytes(&self) -> usize {
        self.table.map_or(0, |table| table.len() * size_of::<ChainLink>())
    }

    /// The slab that contains `address`.
    #[inline]
    pub(super) fn find(&self, address: usize) -> Option<PoolSlab<T, P>> {
        let base = address & !(PoolSlab::<T, P>::BYTES - 1);
        let mut link = Self::bucket(self.buckets(), base).get();
        loop {
            // SAFETY: a slab is removed from its chain before it is freed.
            let slab = unsafe { PoolSlab::from_raw(link?) };
            if slab.raw().addr().get() == base {
                return Some(slab);
            }
            link = slab.header().chain.get();
        }
    }

    pub(super) fn insert(&mut self, slab: PoolSlab<T, P>, frames: &Frames<P>) {
        Self::link(self.buckets(), slab);
        self.len += 1;
        if self.len > 2 * self.buckets().len() {
            self.resize(frames);
        }
    }

    pub(super) fn remove(&mut self, slab: PoolSlab<T, P>) {
        let mut link = Self::bucket(self.buckets(), slab.raw().addr().get());
        while let Some(next) = link.get().filter(|&next| next != slab.raw()) {
            // SAFETY: as in `find`.
            link = unsafe { &next.as_ref().chain };
        }
        link.set(slab.header().chain.get());
        self.len -= 1;
    }

    /// Gives back a table that has become far too large.
    pub(super) fn trim(&mut self, frames: &Frames<P>) {
        let fits_inline = self.len <= INLINE;
        if self.table.is_some() && (fits_inline || self.wanted() * 4 <= self.buckets().len()) {
            self.resize(frames);
        }
    }

    fn wanted(&self) -> usize {
        self.len.next_power_of_two().max(P::FRAME_SIZE / size_of::<ChainLink>())
    }

    fn resize(&mut self, frames: &Frames<P>) {
        let table = if self.len <= INLINE {
            None
        } else {
            let count = self.wanted() * size_of::<ChainLink>() / P::FRAME_SIZE;
            // Zeroed memory is a table of empty buckets.
            let taken = frames.pages().alloc_run(count, P::FRAME_SIZE, true, Effort::AtHand);
            let Some(memory) = taken else { return };
            Some(NonNull::slice_from_raw_parts(memory.cast(), self.wanted()))
        };
        let (old, old_bytes) = (self.table, self.table_bytes());
        // Only a table is ever replaced by the inline buckets, which moving out has left empty.
        for bucket in self.buckets() {
            while let Some(header) = bucket.get() {
                // SAFETY: as in `find`.
                let slab = unsafe { PoolSlab::from_raw(header) };
                bucket.set(slab.header().chain.get());
                Self::link(self.buckets_of(table), slab);
            }
        }
        self.table = table;
        if let Some(old) = old {
            // SAFETY: `alloc_run` gave these frames, and nothing refers to them any more.
            let _ = unsafe { frames.pages().free_run(old.addr().get(), old_bytes / P::FRAME_SIZE) };
        }
    }

    fn buckets(&self) -> &[ChainLink] {
        self.buckets_of(self.table)
    }

    fn buckets_of(&self, table: Option<NonNull<[ChainLink]>>) -> &[ChainLink] {
        // SAFETY: a table is this directory's own until `resize` frees it, which needs `&mut self`.
        table.map_or(&self.inline, |table| unsafe { table.as_ref() })
    }

    /// Fibonacci hashing, since slabs lie at regular strides.
    fn bucket(buckets: &[ChainLink], base: usize) -> &ChainLink {
        const GOLDEN: usize = (0x9e37_79b9_7f4a_7c15_u64 >> (u64::BITS - usize::BITS)) as usize;
        let hash = (base / PoolSlab::<T, P>::BYTES).wrapping_mul(GOLDEN);
        &buckets[hash >> (usize::BITS - buckets.len().trailing_zeros())]
    }

    fn link(buckets: &[ChainLink], slab: PoolSlab<T, P>) {
        let bucket = Self::bucket(buckets, slab.raw().addr().get());
        slab.header().chain.set(bucket.replace(Some(slab.raw())));
    }
}
