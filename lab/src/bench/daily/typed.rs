//! `typed`: churn of one kind of kernel object, in a `Cache` for us and in the heap for the peers.

use std::alloc::Layout;
use std::hint::black_box;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use anyhow::Result;
use fastrand::Rng;
use framewright::{Cache, Memory, Object};

use super::{HEAP_SIZE, Row, SEED, STEPS, quickest, rows};
use crate::bench::contest::{Contest, Entrant};
use crate::bench::heap::{self, Heap, Start};
use crate::bench::report::OURS;
use crate::bench::timing::{Deadline, Lane, Outcome, Stop, on_threads, time};
use crate::cpu::Shared;
use crate::ram::Ram;

/// An object of so many words. Only its first is written, so that the time is the allocator's.
type Words<const WORDS: usize> = MaybeUninit<[u64; WORDS]>;

struct Picks {
    live: u32,
    /// For each thread, which of its objects to replace.
    picks: Vec<Vec<u32>>,
}

impl Picks {
    fn new(live: u32, threads: u32) -> Self {
        let mut rng = Rng::with_seed(SEED);
        let picks = |_| (0..STEPS).map(|_| rng.u32(..live)).collect();
        Self { live, picks: (0..threads).map(picks).collect() }
    }

    /// Gives `free` every object that `alloc` made, once, unless the run stops early.
    #[inline(always)]
    fn play<A: ?Sized, Handle>(
        &self,
        allocator: &mut A,
        alloc: impl Fn(&mut A) -> Option<Handle>,
        free: impl Fn(&mut A, Handle),
        lane: Lane<'_>,
    ) -> Outcome {
        let live: Option<Vec<_>> = (0..self.live).map(|_| alloc(allocator).map(Some)).collect();
        let mut live = lane.ready(live).ok_or(Stop::OutOfMemory)?;
        let picks = &self.picks[lane.index][..];
        let figure = time(picks.len(), || {
            lane.deadline.each(picks, |&pick| {
                let slot = &mut live[pick as usize];
                free(allocator, slot.take()?);
                *slot = Some(alloc(allocator)?);
                Some(())
            })
        })?;
        live.into_iter().flatten().for_each(|object| free(allocator, object));
        Ok(figure)
    }
}

fn in_cache<const WORDS: usize>(ram: &Ram, picks: &Picks, deadline: Deadline) -> Outcome {
    type Ours<const WORDS: usize> = &'static Cache<Words<WORDS>, Shared>;
    // A cache and its frames must never move, so each run leaks its own two records.
    let memory: &'static Memory<Shared> = Box::leak(Box::default());
    // SAFETY: the last allocator on this range is no longer used, and nor is this one after the run.
    unsafe { heap::kernel::init(memory, ram.range(), picks.picks.len()) }?;
    let cache: Ours<WORDS> = Box::leak(Box::new(Cache::new("object", memory.frames())));
    // Hidden, so that these are indirect calls, as the peers' are.
    let alloc: fn(Ours<WORDS>) -> Option<Object<Words<WORDS>, Shared>> =
        black_box(|cache| Some(cache.reserve().ok()?.write(MaybeUninit::uninit())));
    let free: fn(Object<Words<WORDS>, Shared>) = black_box(drop);

    let mut handles = vec![Box::new(cache); picks.picks.len()];
    let figure = on_threads(&mut handles, deadline, &|cache, lane| {
        let new = |cache: &mut Ours<WORDS>| {
            let mut object = alloc(cache)?;
            // SAFETY: the object has at least a word.
            unsafe { object.as_mut_ptr().cast::<u64>().write_volatile(1) };
            Some(object)
        };
        picks.play(cache, new, |_, object| free(object), lane)
    })?;
    heap::kernel::check(memory).map(|()| figure)
}

fn in_heap(heap: &mut dyn Heap, layout: Layout, picks: &Picks, lane: Lane<'_>) -> Outcome {
    picks.play(
        heap,
        // SAFETY: the block is aligned for a word, and has at least one.
        |heap| heap.alloc(layout).inspect(|block| unsafe { block.cast::<u64>().write_volatile(1) }),
        // SAFETY: `play` passes each block that it was given once.
        |heap, block: NonNull<u8>| unsafe { heap.free(block, layout) },
        lane,
    )
}

fn enter<const WORDS: usize>(contest: &mut Contest<'_>, suffix: &str, live: u32) -> Result<()> {
    // Our entrant starts no heap.
    let entrants: Vec<Entrant<Option<Start>>> = quickest(heap::entrants(true))
        .into_iter()
        .map(|Entrant { name, start }| Entrant { name, start: (name != OURS).then_some(start) })
        .collect();
    for Row { workload, threads } in rows("typed", suffix, Some([1.2, 5.0])) {
        let prepare = || Ok((Ram::touched(HEAP_SIZE)?, Picks::new(live, threads)));
        contest.run(workload, &entrants, prepare, |start, (ram, picks), deadline| {
            let Some(start) = start else { return in_cache::<WORDS>(ram, picks, deadline) };
            // SAFETY: the last heap on this range is gone, and this one goes before the range does.
            let mut handles = unsafe { start(ram.range(), threads as usize) }?;
            let layout = Layout::new::<Words<WORDS>>();
            on_threads(&mut handles, deadline, &|heap, lane| in_heap(heap, layout, picks, lane))
        })?;
    }
    Ok(())
}

pub fn run(contest: &mut Contest<'_>) -> Result<()> {
    enter::<24>(contest, "", 4096)?;
    enter::<6>(contest, "-small", 256)?;
    enter::<200>(contest, "-large", 20_000)
}
