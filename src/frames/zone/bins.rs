//! Queues of blocks, with a bitmap of those that are not empty.
//!
//! A queue's last block has no `next`, and is its first block's `previous`.

use core::iter;

use crate::frames::meta::{BlockRef, Field, Link, Record};

/// The bins 1 to `N`, which is at most 31. Bin 0 stands for being in none. A lock guards them, but anybody may
/// peek at which are occupied.
pub(crate) struct Bins<const N: usize> {
    occupied: Field,
    first: [Link<Record>; N],
}

impl<const N: usize> Bins<N> {
    pub(super) const fn new() -> Self {
        Self { occupied: Field::new(0), first: [const { Link::none() }; N] }
    }

    #[inline]
    fn head(&self, bin: u32) -> &Link<Record> {
        &self.first[(bin as usize).wrapping_sub(1).min(N - 1)]
    }

    pub(crate) fn heads(&self) -> &[Link<Record>] {
        &self.first
    }

    #[inline]
    pub(super) fn first(&self, bin: u32) -> Option<BlockRef> {
        self.head(bin).get()
    }

    /// The lowest bin from `bin` on that is not empty.
    #[cfg_attr(target_pointer_width = "64", inline)]
    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    pub(crate) fn lowest_from(&self, bin: u32) -> Option<u32> {
        let left = self.occupied.get() & u32::MAX.checked_shl(bin)?;
        (left != 0).then(|| left.trailing_zeros())
    }

    #[inline]
    pub(crate) fn highest(&self) -> Option<u32> {
        self.occupied.get().checked_ilog2()
    }

    /// Takes a block out of its bin, if it is in one.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(super) fn remove(&self, block: BlockRef) {
        let bin = block.bin.get();
        let Some(first) = (bin != 0).then(|| self.first(bin)).flatten() else { return };
        let (previous, next) = (block.previous.get(), block.next.get());
        match previous.filter(|_| !first.is(block)) {
            Some(previous) => previous.next.set(next),
            None => self.head(bin).set(next),
        }
        if first.is(block) && next.is_none() {
            self.occupied.set(self.occupied.get() & !(1 << (bin % 32)));
        }
        next.unwrap_or(first).previous.set(previous);
        block.bin.set(0);
    }

    /// Moves a block to the back of a bin, or to its `front`.
    #[cfg_attr(target_pointer_width = "64", inline)]
    pub(super) fn put(&self, block: BlockRef, bin: u32, front: bool) {
        self.remove(block);
        if bin == 0 {
            return;
        }
        let first = self.first(bin);
        let last = first.and_then(|it| it.previous.get());
        block.bin.set(bin);
        block.previous.set(last.or(Some(block)));
        block.next.set(first.filter(|_| front));
        first.inspect(|first| first.previous.set(Some(block)));
        match last.filter(|_| !front) {
            Some(last) => last.next.set(Some(block)),
            None => self.head(bin).set(Some(block)),
        }
        self.occupied.set(self.occupied.get() | 1 << (bin % 32));
    }

    /// How many blocks are linked. `None` if a link or the bitmap is wrong, or a block does not `belong`. The
    /// caller has checked that each `next` leads to a record.
    pub(super) fn count_checked(&self, belongs: impl Fn(BlockRef) -> bool) -> Option<usize> {
        let count = |bin: u32| {
            let first = self.first(bin);
            ((self.occupied.get() >> bin & 1 != 0) == first.is_some()).then_some(())?;
            iter::successors(first, |it| it.next.get()).try_fold(0, |count, block| {
                let back = block.next.get().or(first)?.previous.address();
                let is_linked = back == core::ptr::from_ref(block).addr();
                (is_linked && block.bin.get() == bin && belongs(block)).then_some(count + 1)
            })
        };
        (1..=N as u32).map(count).sum()
    }
}
