//! Faults that users of other heaps have met.

use std::ptr::NonNull;

use framewright::ResizeError;
use framewright::arena::{Arena, InitError};

use super::ram::{KIB, MIB, Ram, aligned, bytes, exhaust, give, is_painted, paint, take};

#[test]
fn a_tiny_or_odd_range_is_refused_or_works_and_is_never_overrun() {
    let sizes = (0..=if cfg!(miri) { 136 } else { 1100 }).step_by(if cfg!(miri) { 17 } else { 1 });
    for (size, skew) in sizes.flat_map(|size| (0..=15).map(move |skew| (size, skew))) {
        let mut ram = Ram::new(size + 128);
        let range = 32 + skew..32 + skew + size;
        match Arena::new(&mut ram.bytes()[range.clone()]) {
            Ok(mut arena) => {
                let blocks = exhaust(&mut arena, 8);
                assert!(size >= 128 && !blocks.is_empty());
                blocks.iter().for_each(|&block| paint(block, 8, 1));
                blocks.iter().for_each(|&block| give(&mut arena, block, 8));
                arena.validate().unwrap();
            }
            Err(error) => {
                assert!(size < 128);
                let InitError::TooSmall { needed, available, .. } = error else {
                    panic!("{error}")
                };
                assert_eq!((needed.get(), available.get()), (128, size as u64));
            }
        }
        let outside = ram.bytes().iter().enumerate().filter(|(index, _)| !range.contains(index));
        // SAFETY: the canaries were written.
        assert!(outside.into_iter().all(|(_, byte)| unsafe { byte.assume_init() } == Ram::CANARY));
    }
}

#[test]
#[cfg(all(target_pointer_width = "64", not(miri)))]
fn a_range_of_4_gib_works_and_a_larger_one_is_refused() {
    const LIMIT: usize = 1 << 32;
    let mut map = memmap2::MmapOptions::new().len(LIMIT + 1).no_reserve_swap().map_anon().unwrap();
    // SAFETY: the mapping is ours.
    let refused = unsafe { Arena::from_raw(map.as_mut_ptr(), LIMIT + 1) }.unwrap_err();
    assert_eq!(refused.to_string(), "one range of a heap may have at most 4 GiB");
    // Poison would touch every page.
    let size = if cfg!(feature = "poison") { 64 * MIB } else { LIMIT };
    // SAFETY: the mapping is ours.
    let mut arena = unsafe { Arena::from_raw(map.as_mut_ptr(), size) }.unwrap();
    let all = arena.stats().free.get() as usize;
    let (most, last) = (take(&mut arena, all - 8), take(&mut arena, 8));
    give(&mut arena, last, 8);
    give(&mut arena, most, all - 8);
    assert_eq!(take(&mut arena, all), most);
}

#[test]
fn huge_requests_fail_and_change_nothing() {
    let mut ram = Ram::new(if cfg!(miri) { 16 * KIB } else { 16 * MIB });
    let mut arena = ram.arena();
    let block = take(&mut arena, 100);
    paint(block, 100, 3);
    let before = arena.stats();
    // The second and third would pass for small sizes if they were cut to 32 bits of granules.
    let sizes = [12 << 30, (1 << 35) + 8, (1 << 32) + 8, isize::MAX as u64];
    for size in sizes.into_iter().filter_map(|size| usize::try_from(size).ok()) {
        assert_eq!(arena.alloc(bytes(size)).unwrap_err().size.get(), size as u64);
        for size in [size, usize::MAX] {
            // SAFETY: the block is live.
            let outcome = unsafe { arena.resize(block, bytes(100), size) };
            assert_eq!(outcome, Err(ResizeError::NoRoom));
        }
    }
    // On 32 bits an address this aligned exists, but not in so small a part of the space.
    assert!(arena.alloc(aligned(1, 1 << (usize::BITS - 2))).is_err());
    let after = arena.stats();
    assert_eq!((after.used, after.largest_free), (before.used, before.largest_free));
    assert!(is_painted(block, 100, 3));
    arena.validate().unwrap();
}

#[test]
fn sizes_need_not_be_multiples_of_their_alignment() {
    let mut ram = Ram::new(16 * KIB);
    let mut arena = Arena::new(&mut ram.bytes()[3..]).unwrap();
    for (size, align) in [(1068, 8), (1, 4096), (24, 16), (96, 64)] {
        let block = arena.alloc(aligned(size, align)).unwrap();
        assert_eq!((block.addr().get() % align, block.len()), (0, size.next_multiple_of(8)));
    }
    assert_eq!(arena.stats().used.get(), 1072 + 8 + 24 + 96, "padding stays free");
}

#[test]
fn a_moving_resize_keeps_the_prefix_the_alignment_and_the_neighbours() {
    let mut ram = Ram::new(16 * KIB);
    let mut arena = ram.arena();
    let layout = aligned(100, 128);
    let blocks = [0, 1, 2].map(|seed| {
        let block = arena.alloc(layout).unwrap().cast();
        paint(block, 100, seed);
        block
    });
    // SAFETY: the block is live, and only each result is used afterwards.
    unsafe {
        assert_eq!(arena.resize_in_place(blocks[1], layout, 5000), Err(ResizeError::NoRoom));
        let grown = arena.resize(blocks[1], layout, 5000).unwrap().cast();
        assert!(
            grown != blocks[1]
                && grown.addr().get().is_multiple_of(128)
                && is_painted(grown, 100, 1)
        );
        paint(grown, 5000, 1);
        let shrunk = arena.resize(grown, aligned(5000, 128), 4).unwrap();
        assert!(shrunk.cast() == grown && shrunk.len() == 8 && is_painted(grown, 4, 1));
    }
    assert!(is_painted(blocks[0], 100, 0) && is_painted(blocks[2], 100, 2));
}

#[test]
fn a_freed_block_can_be_had_again_in_a_full_heap() {
    for layout in [bytes(20_001), aligned(20_001, 4096), bytes(1)] {
        let mut ram = Ram::new(64 * KIB);
        let mut arena = ram.arena();
        let block = arena.alloc(layout).unwrap();
        exhaust(&mut arena, 256);
        exhaust(&mut arena, 1);
        assert_eq!(arena.stats().free.get(), 0);
        give(&mut arena, block.cast(), layout.size());
        assert_eq!(arena.alloc(layout), Ok(block));
    }
}

#[test]
#[cfg_attr(miri, ignore = "too many blocks")]
fn an_emptied_heap_serves_its_largest_request_again() {
    for scale in [1, 4] {
        let mut ram = Ram::new(scale * MIB);
        let mut arena = ram.arena();
        for size in [scale * 900 * KIB, 100 * KIB] {
            let block = take(&mut arena, size);
            give(&mut arena, block, size);
        }
        let mut blocks = exhaust(&mut arena, 64);
        // Those that are freed first lie all over the range.
        blocks.sort_by_key(|block| block.addr().get() / 64 % 4096);
        blocks.into_iter().for_each(|block| give(&mut arena, block, 64));
        take(&mut arena, scale * 900 * KIB);
        assert_eq!(arena.stats().failures, 1);
    }
}

#[test]
#[cfg_attr(miri, ignore = "too large")]
fn a_free_run_of_17_mib_keeps_its_length() {
    let mut ram = Ram::new(20 * MIB);
    let mut arena = ram.arena();
    let [_, run, after] = [1000, 17 * MIB, 1000].map(|size| take(&mut arena, size));
    give(&mut arena, run, 17 * MIB);
    let halves = [9 * MIB, 8 * MIB].map(|size| take(&mut arena, size).addr().get());
    assert_eq!(halves, [run.addr().get(), after.addr().get() - 8 * MIB]);
    assert_eq!(arena.stats().used.get() as usize, 17 * MIB + 2000);
    arena.validate().unwrap();
}

#[test]
fn the_figures_add_up_on_an_odd_range_from_empty_to_full() {
    let mut ram = Ram::new(1028);
    let mut arena = Arena::new(&mut ram.bytes()[1..]).unwrap();
    loop {
        let stats = arena.stats();
        assert_eq!((stats.used + stats.free + stats.overhead).get(), 1027);
        if arena.alloc(bytes(5)).is_err() {
            assert_eq!((stats.free.get(), stats.largest_free.get()), (0, 0));
            break;
        }
    }
    assert!(arena.stats().to_string().ends_with("overhead, 1 failures, 0 misuses"));
}

#[test]
fn the_control_block_leaves_room_for_one_block_of_each_size() {
    let mut ram = Ram::new(16 * KIB);
    let mut arena = ram.arena();
    assert!((16..=512).step_by(16).all(|size| arena.alloc(bytes(size)).is_ok()));
}

#[test]
fn a_zeroed_block_is_zero_over_its_usable_length() {
    let mut ram = Ram::new(KIB);
    let block: NonNull<[u8]> = ram.arena().alloc_zeroed(bytes(97)).unwrap();
    // SAFETY: the block was zeroed.
    assert_eq!(unsafe { block.as_ref() }, [0; 104]);
}
