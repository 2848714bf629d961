//! Checks a zone's lists and counts against its blocks, for `validate`.

use super::free_runs::{FreeRuns, starts_a_run};
use super::home::{Home, bin_of};
use super::pool::Pool;
use crate::base::extent::Frame;
use crate::frames::meta::{BLOCK, BlockRef, HomeId, Kind, Lifetime, Role};

/// What is wrong, and near which frame.
pub(crate) type Finding<T = ()> = Result<T, (&'static str, Frame)>;

pub(crate) fn check(holds: bool, otherwise: &'static str, near: Frame) -> Finding {
    if holds { Ok(()) } else { Err((otherwise, near)) }
}

impl Pool<'_> {
    /// `blocks` has the first frame of each of the zone's blocks. `homes` are all its homes, and nothing uses them.
    pub(crate) fn audit<'h>(
        &self,
        blocks: impl Iterator<Item = Frame> + Clone,
        homes: impl Iterator<Item = (HomeId, &'h Home)> + Clone,
        near: Frame,
    ) -> Finding {
        // The links are safe to follow if, by a checksum, they lead to exactly the blocks that say they are in a bin.
        let hash = |address: usize| address.wrapping_mul(address >> 4 | 1);
        let heads = homes.clone().flat_map(|(_, home)| home.links()).map(|it| it.address());
        let heads = heads.chain(
            self.lists.reserves.heads().iter().chain(self.runs.bins.heads()).map(|it| it.address()),
        );
        let mut balance = heads.map(hash).fold(0, usize::wrapping_add);
        let (mut runs, mut whole, mut purged, mut binned, mut counted) = (0, 0, 0, 0, 0);
        for start in blocks {
            let (kind, record) = (self.blocks.kind(start), self.blocks.record(start));
            if let Some(block) = record {
                let is_split = block.role() != Role::Whole;
                check(
                    block.start == start && is_split == (kind == Kind::SPLIT),
                    "a block's record is damaged",
                    start,
                )?;
                if block.bin.get() != 0 {
                    let own = core::ptr::from_ref(block).addr();
                    balance =
                        balance.wrapping_add(hash(block.next.address())).wrapping_sub(hash(own));
                }
                if is_split {
                    check(Self::is_in_its_bin(block), "a split block is in the wrong bin", start)?;
                    (binned, counted) = (
                        binned + (block.bin.get() != 0) as usize,
                        counted + (block.counted() as isize),
                    );
                }
            }
            if starts_a_run(&self.blocks, start) {
                let length = FreeRuns::checked_length(&self.blocks, start);
                (runs, whole) = (
                    runs + 1,
                    whole + (length.ok_or(("a free run's tags are wrong", start))?) as usize,
                );
            }
            purged += if kind == Kind::PURGED { BLOCK } else { 0 };
        }
        check(balance == 0, "a list of blocks is damaged", near)?;
        let linked = self.runs.bins.count_checked(|it| starts_a_run(&self.blocks, it.start));
        check(linked == Some(runs), "the free list is damaged", near)?;
        let linked = homes.clone().flat_map(|(id, home)| {
            Lifetime::ALL.map(|lifetime| {
                let belongs = |it: BlockRef| {
                    (it.home(), it.role(), it.lifetime()) == (id, Role::Filed, lifetime)
                };
                home.bins(lifetime).count_checked(belongs)
            })
        });
        check(
            linked.sum::<Option<usize>>() == Some(binned),
            "a list of split blocks is damaged",
            near,
        )?;
        let (counts, surplus) =
            (self.split.counts, homes.map(|(_, it)| it.surplus.get() as usize).sum::<usize>());
        let free = (whole * BLOCK).wrapping_add_signed(counted);
        let is_right = (whole, free, purged)
            == (self.runs.frames.get() / BLOCK, counts.free() + surplus, counts.purged.get());
        check(is_right, "a zone's counts are wrong", near)
    }

    fn is_in_its_bin(block: BlockRef) -> bool {
        let is_filed = block.role() == Role::Filed;
        let is_bounded = || {
            block.sweep().longest() <= block.length.get() && block.free_frames() == block.counted()
        };
        block.bin.get() == if is_filed { bin_of(block.counted()) } else { 0 }
            && (!is_filed || block.free_frames() < BLOCK as i32)
            && (block.home() != HomeId::POOL || is_bounded())
    }
}
