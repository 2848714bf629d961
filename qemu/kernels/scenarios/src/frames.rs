//! Frames and runs from the machine's own RAM.

use alloc::vec;
use alloc::vec::Vec;
use core::iter;

use fastrand::Rng;
use framewright::{
    AllocError, Bytes, ClaimError, GIB, KIB, Lifetime, MIB, MisuseKind, PhysAddr, PhysRange,
    Purpose,
};

use crate::FRAMES;
use crate::harness::free_frames;
use crate::pattern::{Block, FRAME, Stamped};
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    frames_can_all_be_taken_and_merge_again,
    frames_survive_churn,
    frames_serve_every_2m_and_1g_run,
    frames_are_claimed_split_and_merged,
    frames_are_shared_until_the_last_release,
    frames_of_a_run_are_freed_page_by_page,
    frames_for_dma_are_zeroed_low_and_within_a_boundary,
    frames_come_in_whole_batches_or_not_at_all,
    huge_reserve_outlasts_small_requests,
];

pub fn frames_can_all_be_taken_and_merge_again() {
    let mut taken = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    let free = free_frames();
    let largest = FRAMES.fragmentation().largest_run;
    assert!(largest.get() > free.get() / 4, "the largest run is only {largest} of {free} frames");
    drop(FRAMES.request(largest).alloc().unwrap());

    let refusal = loop {
        match FRAMES.alloc() {
            Ok(frame) => taken.push(Stamped::new(frame, 0)),
            Err(refusal) => break refusal,
        }
    };
    assert!(
        matches!(refusal, AllocError::OutOfMemory { free, .. } if free.get() == 0),
        "{refusal}"
    );
    assert_eq!(taken.len() as u64, free.get());

    Rng::with_seed(1).shuffle(&mut taken);
    taken.clear();
    assert_eq!(FRAMES.request(largest).alloc().unwrap().frames(), largest);
}

pub fn frames_survive_churn() {
    let mut rng = Rng::with_seed(2);
    let mut held: Vec<Option<Stamped>> = iter::repeat_with(|| None).take(400).collect();
    for _ in 0..50_000 {
        let (frames, align) = match rng.u8(..20) {
            0 => (rng.u64(1..100), FRAME << rng.u8(..5)),
            1..5 => (rng.u64(2..9), FRAME),
            _ => (1, FRAME),
        };
        let lifetime =
            [Lifetime::Unmovable, Lifetime::Reclaimable, Lifetime::Movable][rng.usize(..3)];
        let run = FRAMES.request(frames).align(align).lifetime(lifetime).alloc().unwrap();
        assert!(run.start().get().is_multiple_of(align) && run.frames().get() == frames);
        held[rng.usize(..400)] = Some(Stamped::new(run, rng.u64(..)));
    }
}

/// Takes every page of `size`, and checks a word at both ends of a sample of them.
fn take_every_page(size: Bytes) -> (u64, PhysRange) {
    let mut pages = Vec::with_capacity((FRAMES.stats().total.get() * FRAME / size.get()) as usize);
    pages.extend(iter::from_fn(|| FRAMES.request_page(size).anywhere().alloc().ok()));
    pages.sort_unstable_by_key(|page| page.start());
    assert!(pages.iter().all(|page| page.start().get().is_multiple_of(size.get())));
    assert!(pages.windows(2).all(|pair| pair[0].range().end() <= pair[1].start()));

    // Each page touched costs the host RAM.
    let sample = pages.iter().step_by(pages.len().div_ceil(16)).chain(pages.last());
    let sample = sample.filter(|page| page.range().end() <= machine::paging::CEILING);
    let ends = sample.flat_map(|page| [page.start().get(), page.range().end().get() - 8]);
    let word = |address: u64| machine::paging::to_virt::<u64>(address.into());
    // SAFETY: the pages are owned and mapped.
    unsafe {
        ends.clone().for_each(|address| word(address).write_volatile(address));
        ends.for_each(|address| assert_eq!(word(address).read_volatile(), address));
    }
    (pages.len() as u64, PhysRange::new(pages[0].start(), pages[pages.len() - 1].range().end()))
}

fn frames_serve_every_2m_and_1g_run() {
    let ram = FRAMES.stats().total.get() * FRAME;
    let (count, span) = take_every_page(2 * MIB);
    let possible = ram / (2 * MIB).get();
    assert!(count + 6 >= possible, "{count} of {possible} 2 MiB pages");
    assert!(span.start() < (4 * GIB).into() && span.end() > (4 * GIB).into(), "only {span}");

    // The kernel breaks one, and firmware tables or the device tree may break another. So does the
    // heap, since the zone above 4 GiB is used first.
    let (count, _) = take_every_page(GIB);
    let installed = ram.div_ceil(GIB.get());
    assert!(count + 3 >= installed, "{count} of {installed} 1 GiB pages");
}

fn frames_are_claimed_split_and_merged() {
    let range = FRAMES.request(16).alloc().unwrap().range();
    let claimed = FRAMES.claim(range).unwrap();
    let inside = PhysRange::at(range.start() + 8 * KIB, 4 * KIB);
    assert!(matches!(FRAMES.claim(inside), Err(ClaimError::Busy { .. })));
    let kernel = PhysRange::at(machine::kernel_image().start(), 4 * KIB);
    assert!(matches!(FRAMES.claim(kernel), Err(ClaimError::NotManaged { .. })));

    let (head, tail) = claimed.split(5).unwrap();
    assert_eq!((head.frames().get(), tail.frames().get()), (5, 11));
    drop(head);
    let head = FRAMES.claim(PhysRange::new(range.start(), tail.start())).unwrap();
    assert_eq!(head.merge(tail).unwrap().range(), range);
}

fn frames_of_a_run_are_freed_page_by_page() {
    let user_pages = || FRAMES.purposes().find(|it| it.0 == Purpose::USER).map(|it| it.1.get());
    let start = FRAMES.request(600).purpose(Purpose::USER).alloc_each().unwrap();
    let frame = |index: u64| start + index * (4 * KIB);
    assert_eq!(user_pages(), Some(600));
    // SAFETY: each frame is freed once for each of its holders.
    unsafe {
        FRAMES.share(frame(300)).unwrap();
        FRAMES.free(frame(7), 1).unwrap();
        FRAMES.free_each(frame(0), 7).unwrap();
        FRAMES.free_each(frame(8), 592).unwrap();
        assert_eq!((user_pages(), FRAMES.holders(frame(300))), (Some(1), Ok(1)));
        FRAMES.free(frame(300), 1).unwrap();
    }
    assert_eq!(user_pages(), None);
}

fn frames_are_shared_until_the_last_release() {
    for size in [4 * KIB, 2 * MIB] {
        let free = free_frames();
        let first = FRAMES.request_page(size).alloc().unwrap().into_shared();
        let (address, frames) = (first.start(), size.get() / FRAME);
        let in_a_page_table = first.share().unwrap().into_raw();
        assert!(!first.is_unique());
        drop(first);
        assert_eq!(FRAMES.holders(address), Ok(1));
        assert_eq!(free_frames().get(), free.get() - frames);
        // SAFETY: the last reference, which is not used again.
        unsafe { FRAMES.free(in_a_page_table, frames) }.unwrap();
        assert_eq!(FRAMES.holders(address).unwrap_err().kind, MisuseKind::Double);
        assert_eq!(free_frames(), free);
    }
}

fn frames_for_dma_are_zeroed_low_and_within_a_boundary() {
    let mut buffers = Vec::with_capacity(1024);
    let lowest = FRAMES.zones().map(|zone| zone.range.start()).min().unwrap();
    let ceiling = lowest + 15 * MIB + 12 * KIB;
    let request = FRAMES.request(5).below(ceiling).boundary(64 * KIB);
    // The second round gets the memory that the first one dirtied.
    for _ in 0..2 {
        buffers.extend(iter::from_fn(|| request.alloc_dma().ok()));
        assert!(buffers.len() > 400, "only {} buffers", buffers.len());
        for buffer in buffers.drain(..) {
            let (first, last) = (buffer.start().get(), buffer.start().get() + 5 * FRAME - 1);
            assert!(last < ceiling.get() && first >> 16 == last >> 16, "at {first:#x}");
            let words = machine::paging::to_virt::<[u64; 5 * 512]>(buffer.start());
            assert_eq!(buffer.as_ptr().as_ptr().addr(), words.addr());
            // SAFETY: the buffer is owned and mapped.
            let words = unsafe { &mut *words };
            assert!(words.iter().all(|&word| word == 0), "{first:#x} is not zeroed");
            words.fill(!0);
        }
    }
}

fn frames_come_in_whole_batches_or_not_at_all() {
    let mut addresses = vec![PhysAddr::new(0); FRAMES.stats().total.get() as usize];
    let free = free_frames();
    assert!(FRAMES.request(1).alloc_batch(&mut addresses).is_err());
    assert_eq!(free_frames(), free);

    let batch = &mut addresses[..1_500];
    FRAMES.request(1).alloc_batch(batch).unwrap();
    assert_eq!(free_frames().get(), free.get() - 1_500);
    // SAFETY: each address is a frame of the batch, and gets one owner.
    let own = |&address| Stamped::new(unsafe { FRAMES.run_from_raw(address, 1) }.unwrap(), 0);
    drop(batch.iter().map(own).collect::<Vec<_>>());
}

fn huge_reserve_outlasts_small_requests() {
    let mut small = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    let free = free_frames().get();
    let huge_page = || FRAMES.request_page(2 * MIB).alloc().ok().map(|run| Stamped::new(run, 0));
    let mut take_the_rest = || {
        small.extend(iter::from_fn(|| FRAMES.alloc().ok()));
        free - small.len() as u64
    };
    assert_eq!(FRAMES.set_huge_reserve(2 * MIB, 4), Ok(4));
    assert_eq!(take_the_rest(), 4 * 512);
    assert!(Block::new(100_000, 8, 0).is_none(), "the heap broke a reserved page");
    assert_eq!(FRAMES.set_huge_reserve(2 * MIB, 3), Ok(3));
    assert_eq!(take_the_rest(), 3 * 512);

    let pages = [(); 4].map(|()| huge_page());
    assert_eq!(pages.each_ref().map(Option::is_some), [true, true, true, false]);
    drop(pages);
    assert_eq!(take_the_rest(), 3 * 512, "freed pages did not return to the reserve");
    assert_eq!(FRAMES.set_huge_reserve(2 * MIB, 0), Ok(0));
}
