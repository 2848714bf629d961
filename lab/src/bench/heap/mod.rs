//! The `heap` group: 128 MiB, which the allocators use one after another.

pub(super) mod firmware;
pub(super) mod kernel;
pub(super) mod peers;
pub(super) mod workloads;

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;

use anyhow::Result;
use framewright::{Bytes, MIB};

use super::contest::{Contest, Entrant, Workload};
use super::report::OURS;
use super::timing::{Lane, Outcome, Stop, on_threads};
use crate::input::events::Trace;
use crate::ram::Ram;

/// The calls behind which every heap is measured. No size is ever zero.
pub trait Heap: Send {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// `block` is live in this heap with this `layout`.
    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout);

    /// # Safety
    ///
    /// `block` is live in this heap with layout `old`, and `new` has the same alignment.
    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { relocate(self, block, old, new) }
    }

    /// Whether blocks lie outside the range, so that dropping the heap would leak them.
    fn needs_emptying(&self) -> bool {
        false
    }

    /// Looks the heap over after a run.
    fn check(&mut self) -> Result<(), Stop> {
        Ok(())
    }
}

/// Resizes by allocating, copying and freeing.
///
/// # Safety
///
/// As for [`Heap::resize`].
#[inline]
unsafe fn relocate<H: Heap + ?Sized>(
    heap: &mut H,
    block: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Option<NonNull<u8>> {
    let moved = heap.alloc(new)?;
    // SAFETY: both blocks are live, and at least that long.
    unsafe {
        moved.copy_from_nonoverlapping(block, old.size().min(new.size()));
        heap.free(block, old);
    }
    Some(moved)
}

/// Starts a fresh heap on a range, and gives a handle to it for each of so many threads. The range
/// must be the heap's alone for as long as a handle is used.
pub type Start = unsafe fn(NonNull<[u8]>, usize) -> Result<Vec<Box<dyn Heap>>, Stop>;

/// A heap that can be started on a range.
pub trait Peer: Heap + Sized + 'static {
    /// # Safety
    ///
    /// `range` is writable and this heap's alone for as long as it is used.
    unsafe fn on(range: NonNull<[u8]>) -> Self;
}

/// What is left of `range` once it has paid for a control structure of type `T`.
pub fn less<T>(range: NonNull<[u8]>) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(range.cast(), range.len().saturating_sub(size_of::<T>()))
}

/// A peer's thread-safe form: the spin lock that its own crate or its users put around it.
struct Locked<A>(Arc<spin::mutex::SpinMutex<A>>);

impl<A: Heap> Heap for Locked<A> {
    fn alloc(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.lock().alloc(layout)
    }

    unsafe fn free(&mut self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: the block is from this heap, has that layout, and is not used again.
        unsafe { self.0.lock().free(block, layout) }
    }

    unsafe fn resize(
        &mut self,
        block: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Option<NonNull<u8>> {
        // SAFETY: the block is the caller's, who uses only the result if there is one.
        unsafe { self.0.lock().resize(block, old, new) }
    }
}

pub fn peer<A: Peer>(name: &'static str, shared: bool) -> Entrant<Start> {
    // SAFETY: the promise of whoever calls a `Start`.
    let single: Start = |range, _| Ok(vec![Box::new(unsafe { A::on(less::<A>(range)) })]);
    let locked: Start = |range, threads| {
        // SAFETY: likewise.
        let heap = Arc::new(unsafe { A::on(less::<A>(range)) }.into());
        Ok((0..threads).map(|_| Box::new(Locked::<A>(Arc::clone(&heap))) as _).collect())
    };
    Entrant { name, start: if shared { locked } else { single } }
}

pub fn entrants(shared: bool) -> Vec<Entrant<Start>> {
    let mimalloc: Start =
        |_, threads| Ok((0..threads).map(|_| Box::new(peers::Mimalloc) as _).collect());
    let ours: Start = if shared { kernel::shared } else { kernel::single };
    let mut entrants = vec![Entrant { name: OURS, start: ours }];
    entrants.extend(peers::all(shared));
    entrants.push(Entrant { name: "ref:mimalloc", start: mimalloc });
    entrants
}

/// Leaves out the peers that the `heap` group shows to be slower than talc and rlsf.
pub fn quickest(mut entrants: Vec<Entrant<Start>>) -> Vec<Entrant<Start>> {
    entrants.retain(|entrant| [OURS, "talc", "rlsf", "ref:mimalloc"].contains(&entrant.name));
    entrants
}

fn enter<Requests: Sync>(
    contest: &mut Contest<'_>,
    workload: Workload,
    field: (&[Entrant<Start>], usize),
    generate: impl FnOnce() -> Result<Requests>,
    play: fn(&mut dyn Heap, &Requests, Lane<'_>) -> Outcome,
) -> Result<()> {
    enter_on(128 * MIB, contest, workload, field, generate, play)
}

/// Runs a workload on heaps of this `size`, with so many threads on each.
pub fn enter_on<Requests: Sync>(
    size: Bytes,
    contest: &mut Contest<'_>,
    workload: Workload,
    (entrants, threads): (&[Entrant<Start>], usize),
    generate: impl FnOnce() -> Result<Requests>,
    play: fn(&mut dyn Heap, &Requests, Lane<'_>) -> Outcome,
) -> Result<()> {
    let prepare = || Ok((Ram::touched(size)?, generate()?));
    contest.run(workload, entrants, prepare, |start, (ram, requests), deadline| {
        // SAFETY: the last heap on this range is gone, and this one goes before the range does.
        let mut handles = unsafe { start(ram.range(), threads) }?;
        let figure = on_threads(&mut handles, deadline, &|a, lane| play(a, requests, lane))?;
        handles[0].check().map(|()| figure)
    })
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    use workloads::{Churn, Script, pair};
    let (single, shared) = (entrants(false), entrants(true));
    let mut firmware = entrants(false);
    firmware[0].start = firmware::start;
    let (plain, locked, two) = ((&single[..], 1), (&shared[..], 1), (&shared[..], 2));
    let timed = Workload::timed;
    let churn = |threads| move || Ok(Churn::new(10_000, threads));

    let sixty_four = || Ok(Layout::from_size_align(64, 8)?);
    enter(contest, timed("pair", 1.1), plain, sixty_four, pair)?;
    enter(contest, timed("churn", 2.0), plain, churn(1), Churn::play)?;
    enter(contest, timed("actions-1k", 1.1), plain, || Script::actions(1_000), Script::play)?;
    enter(contest, timed("actions-30k", 1.0), plain, || Script::actions(30_000), Script::play)?;
    let linux = || Script::of(&Trace::bundled("linux-objects")?);
    enter(contest, timed("linux-objects", 2.0), plain, linux, Script::play)?;
    enter(contest, timed("linux-objects-shared", 2.0), locked, linux, Script::play)?;
    enter(contest, timed("churn-shared", 1.8), locked, churn(1), Churn::play)?;
    enter(contest, timed("churn-2t", 10.0), two, churn(2), Churn::play)?;
    enter(contest, timed("arena-churn", 1.0), (&firmware, 1), churn(1), Churn::play)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entrant_gives_distinct_aligned_blocks_and_keeps_them_through_a_resize() {
        let ram = Ram::touched(4 * MIB).unwrap();
        let [old, new] = [100, 900].map(|size| Layout::from_size_align(size, 32).unwrap());
        for Entrant { name, start } in entrants(false).into_iter().chain(entrants(true)) {
            // SAFETY: one heap at a time has the range, and each block is used within its layout.
            unsafe {
                let heap = &mut start(ram.range(), 1).unwrap()[0];
                let blocks: Vec<_> = (0..=255).map(|_| heap.alloc(old).unwrap()).collect();
                (0..=255).zip(&blocks).for_each(|(mark, block)| block.write_bytes(mark, 100));
                for (mark, block) in (0..=255).zip(blocks) {
                    let block = heap.resize(block, old, new).unwrap();
                    assert_eq!(block.addr().get() % 32, 0, "{name}");
                    assert_eq!(block.cast::<[u8; 100]>().read(), [mark; 100], "{name}");
                    heap.free(block, new);
                }
            }
        }
    }
}
