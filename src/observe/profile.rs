//! The table behind a profiler. Each site's figures are the sum over its blocks in the table, and a
//! site with no blocks is a vacant entry.
#![forbid(unsafe_code)]

use core::fmt;
use core::mem::replace;

use super::Site;
use super::blocks::{Block, Blocks};
use super::snapshot::{Snapshot, Usage};
use crate::Bytes;
use crate::base::unwind::{Finally, without_unwinding};
use crate::platform::{Cpus, Platform};
use crate::sync::Lock;

/// CPUs with a current site of their own. Ids that differ by a multiple of this share one.
const CPUS: usize = if cfg!(target_pointer_width = "64") { 64 } else { 2 };

/// Live memory by [`Site`], for up to `SITES` sites and `BLOCKS` blocks at a time. A
/// [`Profiler`](super::Profiler) fills it in.
///
/// An entry takes 5 words for a site and 3 for a block, all in `.bss`. When either part is full,
/// further blocks are still served, and each [`Snapshot`] says how many were left out. Leave a fifth
/// of `BLOCKS` spare, since a crowded table is slow to search.
///
/// No method fails, and all may be called in an interrupt handler.
pub struct Profile<P: Platform, const SITES: usize, const BLOCKS: usize> {
    table: Lock<Table<SITES, BLOCKS>, P>,
}

struct Table<const SITES: usize, const BLOCKS: usize> {
    sites: [Usage; SITES],
    blocks: Blocks<BLOCKS>,
    current: [Site; CPUS],
    locate: Option<fn() -> Site>,
    /// Blocks of this size and more are always followed.
    interval: u32,
    draws: u32,
    missed: u64,
}

impl<const SITES: usize, const BLOCKS: usize> Table<SITES, BLOCKS> {
    /// What a block of `size` stands for, if it is sampled. Its chance is its share of the interval
    /// and it counts as a whole one, so the expected charge is its size.
    fn sample(&mut self, size: usize) -> Option<isize> {
        let interval = self.interval as usize;
        if size >= interval {
            return Some(size as isize);
        }
        // A scrambled counter: taking every Nth byte could fall in step with a loop.
        self.draws = self.draws.wrapping_add(0x9e37_79b9);
        let mixed = (self.draws ^ self.draws >> 16).wrapping_mul(0x85eb_ca6b);
        let mixed = (mixed ^ mixed >> 13).wrapping_mul(0xc2b2_ae35);
        let drawn = (u64::from(mixed ^ mixed >> 16) * u64::from(self.interval)) >> 32;
        (drawn < size as u64).then_some(interval as isize)
    }

    fn add(&mut self, address: usize, Charge { site, bytes }: Charge) {
        // The block that was here went back to the heap without passing the profiler.
        self.remove(address);
        let known = self.sites.iter().position(|usage| usage.blocks != 0 && usage.site == site);
        match known.or_else(|| self.sites.iter().position(|usage| usage.blocks == 0)) {
            Some(index) if self.blocks.insert(Block { address, bytes, site: index as u16 }) => {
                let usage = &mut self.sites[index];
                usage.site = site;
                usage.bytes = usage.bytes.wrapping_add(bytes);
                usage.blocks += 1;
            }
            _ => self.missed += 1,
        }
    }

    fn remove(&mut self, address: usize) -> Option<Charge> {
        let Block { bytes, site, .. } = self.blocks.remove(address)?;
        let usage = &mut self.sites[usize::from(site)];
        usage.bytes = usage.bytes.wrapping_sub(bytes);
        usage.blocks -= 1;
        Some(Charge { site: usage.site, bytes })
    }
}

impl<P: Platform, const SITES: usize, const BLOCKS: usize> Profile<P, SITES, BLOCKS> {
    /// An empty table that follows every block. Takes constant time, in any context.
    #[must_use]
    pub const fn new() -> Self {
        const { assert!(SITES > 0 && SITES <= 1 << 16, "a profile has 1 to 65,536 sites") };
        let table = Table {
            sites: [Usage::NONE; SITES],
            blocks: Blocks::new(),
            current: [Site::Untagged; CPUS],
            locate: None,
            interval: 0,
            draws: 0,
            missed: 0,
        };
        Self { table: Lock::new(table) }
    }

    /// Runs `work`, and charges what this CPU allocates meanwhile to `site`. Calls nest, and each
    /// adds constant time.
    ///
    /// That includes a handler that interrupts `work` without naming a site of its own. If tasks
    /// can be switched during `work`, use [`set_locator`](Self::set_locator) instead.
    pub fn charge<R>(&self, site: impl Into<Site>, work: impl FnOnce() -> R) -> R {
        let (site, cpu) = (site.into(), P::Cpus::id().get() % CPUS);
        let outer = self.table.with(|table| replace(&mut table.current[cpu], site));
        let _restore = Finally(|| self.table.with(|table| table.current[cpu] = outer));
        work()
    }

    /// Has `locate` name the site of each sampled block outside [`charge`](Self::charge): the running
    /// task's tag, say, or a return address from a walk of the stack. Takes constant time.
    ///
    /// `locate` runs in the context of the allocation, with no lock held, and must not allocate or
    /// unwind.
    pub fn set_locator(&self, locate: fn() -> Site) {
        self.table.with(|table| table.locate = Some(locate));
    }

    /// From now on follows about one block for each `interval` of bytes allocated, and every block
    /// of that size or more. Bytes are then unbiased estimates, and a small table covers a large
    /// heap. Zero follows all blocks; more than 1 GiB counts as that. Takes constant time.
    pub fn set_sampling(&self, interval: impl Into<Bytes>) {
        let interval = interval.into().get().min(1 << 30) as u32;
        self.table.with(|table| table.interval = interval);
    }

    /// The live memory of each site at this moment. Holds the lock for O(`SITES`), and then sorts in
    /// O(`SITES`²).
    #[must_use]
    pub fn snapshot(&self) -> Snapshot<SITES> {
        let mut snapshot = Snapshot::EMPTY;
        self.table.with(|table| {
            snapshot.entries[0] = table.sites;
            snapshot.missed = table.missed;
        });
        snapshot.rank();
        snapshot
    }
}

impl<P: Platform, const SITES: usize, const BLOCKS: usize> Default for Profile<P, SITES, BLOCKS> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P: Platform, const SITES: usize, const BLOCKS: usize> fmt::Debug
    for Profile<P, SITES, BLOCKS>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile").finish_non_exhaustive()
    }
}

/// What one block added to a profile.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) site: Site,
    bytes: isize,
}

/// A profile of any size, so that a profiler's type need not repeat it.
pub(super) trait Ledger: Sync {
    /// Offers a block for sampling. Without an `owner` it goes to the current site.
    fn enter(&self, address: usize, size: usize, owner: Option<Site>);

    fn remove(&self, address: usize) -> Option<Charge>;

    /// Undoes a `remove`.
    fn restore(&self, address: usize, charge: Charge);
}

impl<P: Platform + Sync, const SITES: usize, const BLOCKS: usize> Ledger
    for Profile<P, SITES, BLOCKS>
{
    fn enter(&self, address: usize, size: usize, owner: Option<Site>) {
        let cpu = without_unwinding(P::Cpus::id).get() % CPUS;
        let unplaced = self.table.with(|table| {
            let bytes = table.sample(size)?;
            match (owner, table.current[cpu], table.locate) {
                (None, Site::Untagged, Some(locate)) => return Some((bytes, locate)),
                (Some(site), ..) | (None, site, _) => table.add(address, Charge { site, bytes }),
            }
            None
        });
        if let Some((bytes, locate)) = unplaced {
            self.restore(address, Charge { site: without_unwinding(locate), bytes });
        }
    }

    fn remove(&self, address: usize) -> Option<Charge> {
        self.table.with(|table| table.remove(address))
    }

    fn restore(&self, address: usize, charge: Charge) {
        self.table.with(|table| table.add(address, charge));
    }
}
