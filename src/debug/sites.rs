//! The program's one table of sites, so that a block can name a chain of calls in a byte or two.
//!
//! A site is written once and then linked into its bucket, so a search takes no lock. Two CPUs may add the same one.
#![forbid(unsafe_code)]

use core::sync::atomic::Ordering::{self, Acquire, Relaxed};
use core::sync::atomic::{AtomicU16, AtomicU32};

use super::Calls;
use crate::TaskId;
use crate::base::hint::MAY_BE_BOARD;
use crate::base::origin::{Origin, Site};

const SITES: usize = {
    let (usual, most) = if MAY_BE_BOARD { (63, 255) } else { (4095, 65_535) };
    match option_env!("FRAMEWRIGHT_SITES") {
        None => usual,
        Some(text) => match usize::from_str_radix(text, 10) {
            Ok(sites) if sites <= most => sites,
            _ => panic!(
                "FRAMEWRIGHT_SITES is a number, of at most 255 on a board and 65535 otherwise"
            ),
        },
    }
};
const BUCKETS: usize = (SITES + 1).next_power_of_two();

/// `cargo lab dump` finds it by its signature, and reads the first three fields.
#[repr(C)]
struct Table {
    /// Written with the first site, so that the table takes no room in the image.
    signature: AtomicU32,
    len: AtomicU32,
    /// The first stays empty.
    sites: [Site; SITES + 1],
    next: [AtomicU16; SITES + 1],
    buckets: [AtomicU16; BUCKETS],
}

static TABLE: Table = Table {
    signature: AtomicU32::new(0),
    len: AtomicU32::new(0),
    sites: [const { Site::empty() }; SITES + 1],
    next: [const { AtomicU16::new(0) }; SITES + 1],
    buckets: [const { AtomicU16::new(0) }; BUCKETS],
};

/// Runs `fetch_update` on an atomic, or the same in a critical section where there is no compare-and-swap.
macro_rules! update {
    ($cell:expr, $change:expr) => {{
        #[cfg(target_has_atomic = "32")]
        let old = $cell.fetch_update(Ordering::AcqRel, Acquire, $change).ok();
        #[cfg(not(target_has_atomic = "32"))]
        let old = critical_section::with(|_| {
            let old = $cell.load(Acquire);
            $cell.store($change(old)?, Ordering::Release);
            Some(old)
        });
        old
    }};
}

/// An index into the table. 0 is the unknown site.
#[derive(Clone, Copy)]
pub(crate) struct SiteId(pub(crate) u16);

impl SiteId {
    /// The site of these calls by this task. It is added if it is new, and there are fewer than `limit`.
    #[inline(always)]
    fn of(Calls(calls): &Calls, task: usize, limit: usize) -> Option<Self> {
        let sum = calls.iter().fold(task, |sum, &call| sum.rotate_left(5) ^ call) as u64;
        let bucket = &TABLE.buckets
            [((sum ^ sum >> 32) as u32).wrapping_mul(0x9e37_79b9) as usize >> 16 & (BUCKETS - 1)];
        // Pairs with the update in `add`, before which the site was written.
        let mut id = usize::from(bucket.load(Acquire));
        while id != 0 {
            let site = TABLE.sites.get(id)?;
            let differences =
                site.calls.iter().zip(calls).map(|(known, call)| known.load(Relaxed) ^ call);
            if differences.fold(site.task.load(Relaxed) ^ task, |any, it| any | it) == 0 {
                return Some(Self(id as u16));
            }
            id = TABLE.next[id].load(Relaxed).into();
        }
        Self::add(calls, task, limit, bucket)
    }

    #[cold]
    #[inline]
    fn add(calls: &[usize], task: usize, limit: usize, bucket: &AtomicU16) -> Option<Self> {
        let grow = |len: u32| (len < limit as u32).then_some(len + 1);
        let id = update!(TABLE.len, grow)? as usize + 1;
        TABLE.signature.store(u32::from_le_bytes(*b"fwS1"), Relaxed);
        TABLE.sites[id].calls.iter().zip(calls).for_each(|(cell, &call)| cell.store(call, Relaxed));
        TABLE.sites[id].task.store(task, Relaxed);
        let link = |first: u16| {
            TABLE.next[id].store(first, Relaxed);
            Some(id as u16)
        };
        update!(bucket, link).map(|_| Self(id as u16))
    }
}

/// An [`Origin`] as a block keeps it.
#[derive(Clone, Copy)]
pub(crate) struct Stamp {
    pub(crate) site: SiteId,
    /// As in an `Origin`. If it is 0, the site may have it.
    pub(crate) task: usize,
}

impl Stamp {
    /// Unless the holder `has_room` for the task, that becomes part of the site. The last quarter of the table is kept for
    /// sites without a task, so that many tasks do not crowd out new sites.
    #[inline(always)]
    pub(crate) fn new(calls: &Calls, task: Option<TaskId>, has_room: bool) -> Self {
        let task = task.map_or(0, |task| task.get().wrapping_add(1));
        let with_task =
            (!has_room && task != 0).then(|| SiteId::of(calls, task, SITES * 3 / 4)).flatten();
        Self { site: with_task.or_else(|| SiteId::of(calls, 0, SITES)).unwrap_or(SiteId(0)), task }
    }

    pub(crate) fn origin(self) -> Origin {
        let site = TABLE.sites.get(usize::from(self.site.0)).unwrap_or(Origin::unknown().site);
        Origin { site, task: if self.task == 0 { site.task.load(Relaxed) } else { self.task } }
    }
}
