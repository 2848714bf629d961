//! Where blocks go, and how much of a range they can have.

use std::ptr::NonNull;

use framewright::arena::{Arena, Heap};

use super::ram::{Dice, KIB, MIB, Ram, aligned, exhaust, give, is_painted, offset, paint, take};

/// Allocates and frees at random, then frees what is left. Returns each block's address, or 0.
fn churn(arena: &mut Arena<'_>, limit: usize, steps: usize) -> Vec<usize> {
    let (mut dice, mut live, mut placed) = (Dice::new(1), Vec::new(), Vec::new());
    for _ in 0..steps {
        if live.is_empty() || dice.below(9) < 5 {
            let layout = aligned(1 + dice.below(limit), 1 << dice.below(6));
            let block = arena.alloc(layout).ok().map(NonNull::cast::<u8>);
            placed.push(block.map_or(0, |block| block.addr().get()));
            live.extend(block.map(|block| (block, layout.size())));
        } else {
            let (block, size) = live.swap_remove(dice.below(live.len()));
            give(arena, block, size);
        }
    }
    live.into_iter().for_each(|(block, size)| give(arena, block, size));
    placed
}

#[test]
fn small_ranges_serve_one_block_of_most_of_their_size_when_new_and_after_churn() {
    for (size, block) in [(KIB, 816), (2 * KIB, 1792), (16 * KIB, 15_496)] {
        let mut ram = Ram::new(size);
        let mut arena = ram.arena();
        let whole = take(&mut arena, block);
        give(&mut arena, whole, block);
        let placed = churn(&mut arena, size / 8, if cfg!(miri) { 300 } else { 5000 });
        assert!(placed.contains(&0), "the churn fills the range");
        assert_eq!(take(&mut arena, block), whole);
    }
}

/// The digests hold on 32 and on 64 bits. If one changes, so has the layout or the placement, and
/// the shared pool's version may have to follow.
#[test]
#[cfg_attr(miri, ignore = "too many steps")]
fn placement_is_the_same_on_every_target() {
    let sizes = [KIB, 16 * KIB, 256 * KIB, 2 * MIB];
    let digests = sizes.map(|size| {
        let mut ram = Ram::new(size);
        let base = ram.start().addr().get();
        let placed = churn(&mut ram.arena(), (size / 8).min(1000), 5000);
        let offsets = placed.into_iter().map(|address| address.saturating_sub(base) as u32);
        offsets.fold(0u32, |digest, offset| digest.wrapping_mul(31).wrapping_add(offset))
    });
    assert_eq!(digests, [1763377448, 3781744160, 1129250264, 2913497512]);
}

#[test]
fn a_heap_of_one_bank_places_blocks_as_an_arena_does() {
    use std::alloc::GlobalAlloc;
    let (mut ram, bank) = (Ram::new(4 * KIB), Ram::new(4 * KIB));
    let shift = bank.start().addr().get().wrapping_sub(ram.start().addr().get());
    let (mut arena, heap) = (ram.arena(), Heap::new());
    heap.init(bank.leak()).unwrap();
    let (mut dice, mut live) = (Dice::new(2), Vec::new());
    for _ in 0..if cfg!(miri) { 100 } else { 3000 } {
        let size = 1 + dice.below(400);
        // SAFETY: each block is live in both heaps, with its layout, and is replaced by the result.
        let (ours, theirs, layout) = unsafe {
            if live.len() < 12 {
                let layout = aligned(size, 1 << dice.below(7));
                (arena.alloc(layout).ok(), heap.alloc(layout), layout)
            } else {
                let (ours, theirs, old) = live.swap_remove(dice.below(12));
                if size % 2 == 0 {
                    arena.free(ours, old).unwrap();
                    heap.dealloc(theirs, old);
                    continue;
                }
                let resized = arena.resize(ours, old, size).ok();
                live.extend(resized.is_none().then_some((ours, theirs, old)));
                (resized, heap.realloc(theirs, old, size), aligned(size, old.align()))
            }
        };
        assert_eq!(ours.map_or(0, |ours| ours.addr().get().wrapping_add(shift)), theirs.addr());
        live.extend(ours.map(|ours| (ours.cast(), theirs, layout)));
    }
    assert_eq!(arena.stats(), heap.stats());
}

#[test]
fn blocks_have_no_header_and_freed_neighbours_merge_at_once() {
    let mut ram = Ram::new(4 * KIB);
    let mut arena = ram.arena();
    let blocks = [8, 300, 1, 8].map(|size| take(&mut arena, size));
    let offsets = blocks.map(|block| block.addr().get() - blocks[0].addr().get());
    assert_eq!(offsets, [0, 8, 312, 320]);
    for (index, size) in [(0, 8), (2, 1), (1, 300)] {
        give(&mut arena, blocks[index], size);
    }
    let chunks: Vec<_> = arena.chunks().map(|chunk| (chunk.size.get(), chunk.used)).collect();
    assert_eq!((&chunks[..2], chunks.len()), (&[(320, false), (8, true)][..], 3));
}

#[test]
fn a_request_takes_the_smallest_hole_that_fits() {
    let mut ram = Ram::new(16 * KIB);
    let mut arena = ram.arena();
    let holes = [900, 200, 400].map(|size| (take(&mut arena, size), size, take(&mut arena, 8)));
    holes.iter().for_each(|&(hole, size, _)| give(&mut arena, hole, size));
    assert_eq!(take(&mut arena, 300), holes[2].0);
}

#[test]
fn a_request_finds_the_only_hole_that_fits_wherever_it_is_in_its_bin() {
    for position in 0..4 {
        let mut ram = Ram::new(6 * KIB);
        let mut arena = ram.arena();
        let mut sizes = [1032; 4];
        sizes[position] = 1240;
        let holes = sizes.map(|size| (take(&mut arena, size), size, take(&mut arena, 8)));
        exhaust(&mut arena, 8);
        holes.iter().for_each(|&(hole, size, _)| give(&mut arena, hole, size));
        assert!(arena.alloc(aligned(1248, 8)).is_err());
        assert_eq!((take(&mut arena, 1240), arena.stats().failures), (holes[position].0, 2));
    }
}

#[test]
fn an_aligned_request_finds_the_only_hole_that_has_its_alignment() {
    for size in [8, 24] {
        let mut ram = Ram::new(KIB + 512);
        let mut arena = ram.arena();
        let blocks = exhaust(&mut arena, 8);
        let only = blocks.iter().position(|block| block.addr().get() % 1024 == 0).unwrap();
        for start in [only - 20, only, only - 10, only + 10] {
            blocks[start..][..size / 8].iter().for_each(|&block| give(&mut arena, block, 8));
        }
        assert_eq!(arena.alloc(aligned(size, 1024)).unwrap().cast(), blocks[only]);
    }
}

#[test]
fn a_block_grows_down_into_the_free_chunk_before_it() {
    use std::alloc::GlobalAlloc;
    let heap = Heap::new();
    heap.init(Ram::new(16 * KIB).leak()).unwrap();
    // SAFETY: each block is live with its layout, and only the result is used after the move.
    unsafe {
        let [first, second] = [6000; 2].map(|size| heap.alloc(aligned(size, 8)));
        paint(NonNull::new(second).unwrap(), 6000, 3);
        heap.dealloc(first, aligned(6000, 8));
        let grown = NonNull::new(heap.realloc(second, aligned(6000, 8), 12_000)).unwrap();
        assert!(grown.as_ptr() == first && is_painted(grown, 6000, 3));
    }
    let stats = heap.stats();
    assert_eq!((stats.used.get(), stats.peak.get(), stats.failures), (12_000, 12_000, 0));
    heap.validate().unwrap();
}

#[test]
fn a_block_that_grows_down_keeps_its_alignment_and_takes_only_what_it_needs() {
    let mut ram = Ram::new(4 * KIB);
    let mut arena = ram.arena();
    let hole = take(&mut arena, 2000);
    let block = arena.alloc(aligned(256, 256)).unwrap().cast();
    exhaust(&mut arena, 8)
        .into_iter()
        .filter(|&it| it < block)
        .for_each(|it| give(&mut arena, it, 8));
    give(&mut arena, hole, 2000);
    paint(block, 256, 1);
    // SAFETY: the block is live, and only the result is used after a success.
    unsafe {
        assert!(arena.resize_in_place(block, aligned(256, 256), 768).is_err());
        let grown = arena.resize(block, aligned(256, 256), 768).unwrap().cast();
        assert!(grown == offset(block, -512) && is_painted(grown, 256, 1));
    }
    arena.validate().unwrap();
}

#[test]
fn a_reset_arena_is_as_new() {
    let mut ram = Ram::new(2 * KIB);
    let mut arena = ram.arena();
    let (new, placed) = (arena.stats(), churn(&mut arena, 200, 300));
    take(&mut arena, 500);
    arena.reset();
    assert_eq!(arena.stats(), new);
    assert_eq!(churn(&mut arena, 200, 300), placed);
}

/// The shadow model reads the figures after each step, which closes the heap's open hole. This leaves it open.
#[test]
fn a_heap_places_every_block_as_an_arena_does_while_its_hole_stays_open() {
    use std::alloc::GlobalAlloc;

    use framewright::arena::{Bank, Heap};

    for seed in 0..crate::host::rounds(200) as u64 {
        let (mut rng, size) =
            (fastrand::Rng::with_seed(seed), [600, 4 << 10, 40 << 10][seed as usize % 3]);
        let (mut ram, twin) = (Ram::new(size), Ram::new(size));
        let distance = twin.start().addr().get().wrapping_sub(ram.start().addr().get());
        let (mut arena, heap, mut live) =
            (Arena::new(ram.bytes()).unwrap(), Heap::new(), Vec::new());
        let theirs = |block: std::ptr::NonNull<u8>| {
            twin.start().as_ptr().with_addr(block.addr().get().wrapping_add(distance))
        };
        heap.on_misuse(crate::host::record);
        // SAFETY: the RAM outlives the heap. Each block is live in both until its free, and the heap refuses a second one.
        unsafe {
            heap.init(Bank::from_raw(twin.start().as_ptr(), size)).unwrap();
            for step in 0..2000 {
                let most = if rng.u8(..8) == 0 { 700 } else { 60 };
                let (new, recent) = (
                    super::ram::bytes(rng.usize(1..most)),
                    live.len().saturating_sub(rng.usize(1..5)),
                );
                let index = if rng.bool() { recent } else { rng.usize(..=recent) };
                let (got, placed) = match (rng.u8(..9), (index < live.len()).then(|| live[index])) {
                    (0..4, Some((block, old))) => {
                        arena.free(block, old).unwrap();
                        if step % 2 == 0 {
                            heap.dealloc(theirs(block), old)
                        } else {
                            heap.c_free(theirs(block).cast())
                        }
                        if step % 64 == 0 {
                            heap.c_free(theirs(block).cast());
                            assert_eq!(crate::host::REPORTS.take().len(), 1);
                        }
                        live.remove(index);
                        continue;
                    }
                    (4, Some((block, old))) => {
                        let got = arena
                            .resize(block, old, new.size())
                            .ok()
                            .inspect(|_| _ = live.remove(index));
                        (got, heap.realloc(theirs(block), old, new.size()))
                    }
                    _ => (arena.alloc(new).ok(), heap.alloc(new)),
                };
                assert_eq!(
                    got.map_or(std::ptr::null_mut(), |it| theirs(it.cast())),
                    placed,
                    "seed {seed}, step {step}"
                );
                live.extend(got.map(|it| (it.cast(), new)));
                got.inspect(|_| placed.write_bytes(step as u8, new.size()));
            }
        }
        assert_eq!(
            (heap.stats().used, heap.stats().peak, heap.validate()),
            (arena.stats().used, arena.stats().peak, Ok(()))
        );
        assert_eq!(crate::host::REPORTS.take(), []);
    }
}
