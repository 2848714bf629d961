//! Backed ranges: mapped with the fewest pages, split, and freed only after the flush.

use alloc::vec::Vec;
use core::iter;

use framewright::paging::{Attributes, Rights};
use framewright::vm::{Backing, PageCounts, VmError};
use framewright::{Bytes, GIB, KIB, MIB, PhysAddr};
use machine::paging::{SCRATCH, to_virt};

use super::{
    DATA, Watched, assert_no_tables, local_tlb, map, map_with, mapper, page_at, page_sizes, read,
    unmap, unmap_with, write,
};
use crate::FRAMES;
use crate::harness::free_frames;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![
    huge_range_takes_1g_2m_and_4k_pages,
    huge_range_falls_back_on_a_cpu_without_1g_pages,
    huge_range_takes_smaller_pages_only_if_allowed,
    huge_range_that_fails_half_way_leaves_nothing_behind,
    huge_page_is_split_to_free_or_protect_4k_of_it,
    huge_access_after_unmapping_faults,
    huge_page_stays_out_of_the_pool_until_the_flush,
];

fn by_size(counts: PageCounts) -> [u64; 3] {
    [counts.pages_1g, counts.pages_2m, counts.pages_4k]
}

/// Counts the pages of a range by walking the tables, and checks that what is written through each
/// one arrives in the memory that its entry names.
fn survey(size: Bytes) -> [u64; 3] {
    let (mut counts, mut virt) = ([0_u64; 3], SCRATCH);
    while virt < SCRATCH + size.get() {
        let page = page_at(virt).expect("the range has no holes");
        counts[[GIB, 2 * MIB, 4 * KIB].iter().position(|&size| size == page.size()).unwrap()] += 1;
        assert!(page.start().get().is_multiple_of(page.size().get()));
        assert_eq!(FRAMES.holders(page.start()), Ok(1));
        // Each page touched costs the host RAM, so not all of a long row of huge ones are.
        if page.size() != 2 * MIB || counts[1] < 16 || counts[1].is_multiple_of(64) {
            for offset in [0, page.size().get() - 8] {
                assert!(write(virt + offset, virt + offset));
                let alias = to_virt::<u64>(page.start() + Bytes::new(offset));
                // SAFETY: the range's own memory, in the direct map.
                assert_eq!(unsafe { alias.read_volatile() }, virt + offset);
            }
        }
        virt += page.size().get();
    }
    assert_eq!((virt, read(virt), read(SCRATCH - 8)), (SCRATCH + size.get(), None, None));
    counts
}

fn maps_a_little_over_1g_as(expected: [u64; 3]) {
    let size = GIB + 6 * MIB + 12 * KIB;
    assert_eq!(by_size(map(SCRATCH, size).unwrap()), expected);
    assert_eq!(survey(size), expected);
    unmap(SCRATCH, size);
    assert_eq!(read(SCRATCH), None);
    assert_no_tables();
}

fn huge_range_takes_1g_2m_and_4k_pages() {
    maps_a_little_over_1g_as([1, 3, 3]);
}

fn huge_range_falls_back_on_a_cpu_without_1g_pages() {
    assert!(FRAMES.request_page(GIB).alloc().is_ok(), "only the CPU should be the reason");
    maps_a_little_over_1g_as([0, 515, 3]);
}

fn huge_range_takes_smaller_pages_only_if_allowed() {
    // One frame stays taken in all but three of the free blocks.
    let mut pins = Vec::with_capacity(64);
    pins.extend(iter::from_fn(|| FRAMES.request_page(2 * MIB).alloc().ok()));
    pins.truncate(pins.len() - 3);
    let pins: Vec<_> = pins.into_iter().map(|page| page.split(1).unwrap().0).collect();

    assert!(matches!(map(SCRATCH, 16 * MIB), Err(VmError::Alloc(_))));
    assert_no_tables();
    let counts = map_with(SCRATCH, 16 * MIB, Backing::new(DATA, page_sizes()).or_smaller());
    assert_eq!((by_size(counts.unwrap()), survey(16 * MIB)), ([0, 3, 2560], [0, 3, 2560]));
    unmap(SCRATCH, 16 * MIB);
    drop(pins);
}

fn huge_range_that_fails_half_way_leaves_nothing_behind() {
    let free = free_frames();
    let backing = Backing::new(DATA, page_sizes()).or_smaller();
    let too_much = Bytes::new(free.get() * FRAME * 2);
    assert!(matches!(map_with(SCRATCH + FRAME, too_much, backing), Err(VmError::Alloc(_))));
    assert_eq!((free_frames(), read(SCRATCH + FRAME)), (free, None));
    assert_no_tables();

    let obstacle = SCRATCH + (9 * MIB).get();
    map(obstacle, 4 * KIB).unwrap();
    assert!(write(obstacle, 7));
    let free = free_frames();
    assert!(matches!(map_with(SCRATCH, 16 * MIB, backing), Err(VmError::Occupied(_))));
    assert_eq!((free_frames(), read(obstacle)), (free, Some(7)));
    let pages = (SCRATCH..SCRATCH + (16 * MIB).get()).step_by(FRAME as usize);
    assert!(pages.filter(|&page| page_at(page).is_some()).eq([obstacle]));
    unmap(obstacle, 4 * KIB);
    assert_no_tables();
}

fn huge_page_is_split_to_free_or_protect_4k_of_it() {
    for (size, new_tables) in [(2 * MIB, 1), (GIB, 2)] {
        map(SCRATCH, size).unwrap();
        let whole = page_at(SCRATCH).unwrap();
        assert_eq!(whole.size(), size);
        let behind = |virt: u64| PhysAddr::new(whole.start().get() + (virt - SCRATCH));
        let (hole, guarded) = (SCRATCH + size.get() / 2 + 3 * FRAME, SCRATCH + FRAME);
        let kept = [SCRATCH, guarded, hole - 8, hole + FRAME, SCRATCH + size.get() - 8];
        assert!(kept.iter().chain(&[hole]).all(|&virt| write(virt, virt)));

        let free = free_frames();
        unmap(hole, 4 * KIB);
        assert_eq!((read(hole), free_frames().get()), (None, free.get() + 1 - new_tables));
        assert!(FRAMES.holders(behind(hole)).is_err());
        assert_eq!(page_at(hole + FRAME).unwrap().start(), behind(hole + FRAME));
        assert_eq!(page_at(SCRATCH).unwrap().size(), if size == GIB { 2 * MIB } else { 4 * KIB });

        // SAFETY: the range is this scenario's.
        unsafe { mapper(local_tlb()).protect(guarded, 4 * KIB, Attributes::new(Rights::READ)) }
            .unwrap();
        assert!(!write(guarded, 0) && write(guarded - 8, 0) && write(guarded + FRAME, 0));
        assert!(kept.iter().all(|&virt| read(virt) == Some(virt)));
        unmap(SCRATCH, size);
        assert_no_tables();
    }
}

/// Each page is in the TLB when it is unmapped. The sizes lead to single-page flushes and to a full
/// one, which a global page survives unless the mapper asks for more.
fn huge_access_after_unmapping_faults() {
    // This page keeps the tables in use, since freeing one would make every flush a full one.
    let start = SCRATCH + (2 * MIB).get();
    let anchor = start + MIB.get();
    for attributes in [DATA, DATA.global()] {
        for (size, anchor) in [(4 * KIB, anchor), (400 * KIB, anchor), (4 * MIB, SCRATCH)] {
            map(anchor, 4 * KIB).unwrap();
            map_with(start, size, Backing::new(attributes, page_sizes())).unwrap();
            let probes = [start, start + size.get() - 8];
            assert!(probes.iter().all(|&virt| read(virt) == Some(0) && write(virt, !0)));
            unmap(start, size);
            assert!(probes.iter().all(|&virt| read(virt).is_none() && !write(virt, 1)));
            unmap(anchor, 4 * KIB);
        }
    }
}

fn huge_page_stays_out_of_the_pool_until_the_flush() {
    let mut others = Vec::with_capacity(FRAMES.stats().total.get() as usize);
    map(SCRATCH, 2 * MIB).unwrap();
    let page = page_at(SCRATCH).unwrap();
    others.extend(iter::from_fn(|| FRAMES.alloc().ok()));
    // SAFETY: the page is this scenario's, and nothing writes to it before the flush.
    let words = || unsafe { to_virt::<[u64; 1 << 18]>(page.start()).as_mut() }.unwrap();
    words().fill(0x5eed);

    let mut is_kept = false;
    let check = || is_kept = FRAMES.alloc().is_err() && words().iter().all(|&word| word == 0x5eed);
    unmap_with(Watched(Some(check), local_tlb()), SCRATCH, 2 * MIB);
    assert!(is_kept);
    assert_no_tables();
    assert_eq!((read(SCRATCH), free_frames().get()), (None, 512 + 2));
    assert_eq!(FRAMES.request_page(2 * MIB).alloc().unwrap().range(), page);
}
