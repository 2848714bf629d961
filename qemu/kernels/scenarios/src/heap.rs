//! The kernel heap, as the global allocator and through its other interfaces.

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::alloc::GlobalAlloc;
use core::ptr::NonNull;
use core::{iter, slice};

use allocator_api2::alloc::Allocator;
use fastrand::Rng;
use framewright::ResizeError;

use crate::harness::free_frames;
use crate::pattern::{Block, FRAME, random_size};
use crate::scenario::{Scenario, scenarios};
use crate::{FRAMES, MEMORY};

pub const SCENARIOS: &[Scenario] = scenarios![
    heap_serves_the_alloc_collections,
    heap_serves_allocator_api2_and_hashbrown,
    heap_survives_churn,
    heap_recovers_fully_from_exhaustion,
    heap_serves_odd_layouts_and_refuses_huge_ones,
    heap_zeroes_memory_that_was_dirty,
    heap_resizes_in_place_when_it_can,
    heap_serves_c_code,
    heap_figures_add_up,
];

/// A size from each tier: slab, arena and frame run.
pub const TIER_SIZES: [usize; 3] = [48, 9_000, 400_000];

fn heap_serves_the_alloc_collections() {
    let boxed = core::hint::black_box(Box::new([7_u64; 100]));
    let mut numbers = Vec::new();
    for number in 0..200_000_u64 {
        numbers.push(number);
    }
    let mut names: BTreeMap<u32, String> = (0..5_000).map(|n| (n, format!("task {n}"))).collect();
    names.retain(|n, _| n % 3 == 0);
    let shared = Arc::new(vec![1_u8; 10_000]);
    let holders = vec![Arc::clone(&shared); 100];
    assert!(MEMORY.stats().used().get() > 1_600_000);

    assert_eq!(boxed.iter().sum::<u64>(), 700);
    assert_eq!(numbers.iter().sum::<u64>(), 199_999 * 100_000);
    assert!(names.len() == 1_667 && names.iter().all(|(n, name)| *name == format!("task {n}")));
    drop(holders);
    assert_eq!(Arc::into_inner(shared), Some(vec![1; 10_000]));
}

fn heap_serves_allocator_api2_and_hashbrown() {
    let boxed = allocator_api2::boxed::Box::new_in(41, &MEMORY);
    let mut list = allocator_api2::vec::Vec::new_in(&MEMORY);
    list.extend(0..10_000_u32);
    assert!(list.try_reserve(1 << 30).is_err());
    let mut squares = hashbrown::HashMap::new_in(&MEMORY);
    squares.extend(list.iter().map(|&n| (n, n * n)));
    assert_eq!((*boxed, squares.len(), squares[&9_999]), (41, 10_000, 99_980_001));

    for size in TIER_SIZES {
        let layout = Layout::from_size_align(size + 1, 1).unwrap();
        let block = (&MEMORY).allocate(layout).unwrap();
        assert!(block.len() > layout.size() && block.len() == MEMORY.usable_size_for(layout));
        // SAFETY: the block is live, and any size up to the usable one frees it.
        unsafe { (&MEMORY).deallocate(block.cast(), Layout::array::<u8>(block.len()).unwrap()) };
    }
}

pub fn heap_survives_churn() {
    let mut rng = Rng::with_seed(3);
    let mut held: Vec<_> = iter::repeat_with(|| Block::random(&mut rng)).take(1_000).collect();
    for _ in 0..40_000 {
        let block = &mut held[rng.usize(..1_000)];
        if rng.u8(..4) == 0 {
            assert!(block.resize(random_size(&mut rng)));
        } else {
            *block = Block::random(&mut rng);
        }
    }
}

fn heap_recovers_fully_from_exhaustion() {
    let mut blocks = Vec::with_capacity(140_000);
    let free = (free_frames().get() * FRAME) as usize;
    let largest = (FRAMES.fragmentation().largest_run.get() * FRAME) as usize;
    for size in [256, 9_000, 400_000] {
        blocks.extend(iter::from_fn(|| Block::new(size, 8, size as u8)));
        assert!(blocks.len() * size > free / 100 * 85, "only {} of {size} bytes", blocks.len());
        assert!(!blocks[0].resize(1 << 20), "there was no room to grow");
        Rng::with_seed(4).shuffle(&mut blocks);
        blocks.clear();
        assert!(Block::new(largest, 8, 0).is_some(), "no recovery after blocks of {size} bytes");
    }
}

fn heap_serves_odd_layouts_and_refuses_huge_ones() {
    let odd = [(1068, 8), (1, 4096), (24, 16), (96, 64), (1, 2 << 20)];
    let growth = (1..=4).flat_map(|k| [(k * 65_536, 8), (k * 65_536 - 16, 8)]);
    let served = odd.into_iter().chain(growth).map(|(size, align)| Block::new(size, align, 5));
    assert!(served.collect::<Vec<_>>().iter().all(Option::is_some));

    let [_before, mut moved, _after] = [1, 2, 3].map(|fill| Block::new(100, 128, fill).unwrap());
    assert!(moved.resize(5_000) && moved.resize(4));

    let mut live = TIER_SIZES.map(|size| Block::new(size, 1, 6).unwrap());
    let used = MEMORY.stats().used();
    assert!(Block::new(1, 1 << (usize::BITS - 2), 0).is_none());
    for size in [usize::try_from(12_u64 << 30).unwrap_or(3 << 29), isize::MAX as usize] {
        assert!(Block::new(size, 1, 0).is_none());
        assert!(live.iter_mut().all(|block| !block.resize(size)));
    }
    assert_eq!(MEMORY.stats().used(), used);
}

fn heap_zeroes_memory_that_was_dirty() {
    let mut dirty = Vec::with_capacity(16_384);
    dirty.extend(iter::from_fn(|| Block::new(4096, 8, 0xff)));
    drop(dirty);
    for size in TIER_SIZES.repeat(3) {
        let layout = Layout::array::<u8>(size).unwrap();
        // SAFETY: the block is used only between its allocation and its free.
        unsafe {
            let start = core::hint::black_box(alloc_zeroed(layout));
            let bytes = slice::from_raw_parts_mut(NonNull::new(start).unwrap().as_ptr(), size);
            assert!(bytes.iter().all(|&byte| byte == 0), "{size} bytes are not zeroed");
            bytes.fill(0xff);
            dealloc(core::hint::black_box(start), layout);
        }
    }
}

fn heap_resizes_in_place_when_it_can() {
    let bytes = |size| Layout::array::<u8>(size).unwrap();
    for size in &TIER_SIZES[1..] {
        let mut block = Block::new(*size, 8, 1).unwrap();
        let address = block.address();
        assert!(block.resize(size / 2) && block.address() == address, "{size} moved to shrink");
        assert!(block.resize(*size) && block.address() == address, "{size} moved to grow");
    }
    // SAFETY: the block is live until the last line, and each call names its current size.
    unsafe {
        let small = NonNull::new(MEMORY.alloc(bytes(41))).unwrap();
        let usable = MEMORY.usable_size(small).unwrap();
        assert_eq!(MEMORY.resize_in_place(small, bytes(41), usable).unwrap().len(), usable);
        let refused = MEMORY.resize_in_place(small, bytes(usable), usable + 1);
        assert_eq!(refused, Err(ResizeError::NoRoom));
        MEMORY.dealloc(small.as_ptr(), bytes(usable));
    }
}

fn heap_serves_c_code() {
    assert!(MEMORY.c_calloc(usize::MAX / 2, 3).is_null());
    for size in TIER_SIZES {
        let [plain, zeroed, aligned] = [
            MEMORY.c_malloc(size),
            MEMORY.c_calloc(size / 8, 8),
            MEMORY.c_aligned_alloc(256, size),
        ];
        assert!(!plain.is_null() && !zeroed.is_null() && !aligned.is_null());
        assert!(plain.addr().is_multiple_of(16) && aligned.addr().is_multiple_of(256));
        // SAFETY: each block has `size` bytes, and is freed once.
        unsafe {
            assert!(slice::from_raw_parts(zeroed.cast::<u8>(), size).iter().all(|&byte| byte == 0));
            plain.write_bytes(0x5a, size);
            let grown = MEMORY.c_realloc(plain, size * 10);
            assert!(!grown.is_null());
            assert!(
                slice::from_raw_parts(grown.cast::<u8>(), size).iter().all(|&byte| byte == 0x5a)
            );
            for block in [grown, zeroed, aligned, core::ptr::null_mut()] {
                MEMORY.c_free(block);
            }
        }
    }
}

fn heap_figures_add_up() {
    let used_at_first = FRAMES.stats().used.get() * FRAME - MEMORY.stats().held().get();
    let mut rng = Rng::with_seed(5);
    let _live: Vec<_> = iter::repeat_with(|| Block::random(&mut rng)).take(3_000).collect();

    let requests = || MEMORY.classes().map(|class| class.requests).sum::<u64>();
    let (before, heap) = (requests(), MEMORY.stats());
    machine::println!("{}", MEMORY.report());
    assert_eq!(requests(), before, "the report allocated");

    let frames = FRAMES.stats();
    assert_eq!(frames.free + frames.used, frames.total);
    assert_eq!(FRAMES.zones().map(|zone| zone.total.get()).sum::<u64>(), frames.total.get());
    assert_eq!(frames.used.get() * FRAME, used_at_first + heap.held().get());
    let in_classes = MEMORY.classes().map(|class| class.used * class.size.get()).sum::<u64>();
    assert_eq!(in_classes, heap.slabs.used.get());
    assert!([heap.slabs, heap.spans, heap.runs].iter().all(|tier| tier.used.get() > 0));
}
