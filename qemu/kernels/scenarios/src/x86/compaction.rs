//! Compaction of pages that are mapped and in use.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use framewright::vm::Backing;
use framewright::{Bytes, CompactGoal, FrameData, KIB, Lifetime, MIB, Move, PhysAddr};
use machine::paging::{SCRATCH, to_virt};
use machine::{Machine, println};
use x86_64::VirtAddr;
use x86_64::instructions::tlb;

use super::{DATA, assert_no_tables, map, map_with, page_at, page_sizes, read, unmap, walk, write};
use crate::FRAMES;
use crate::harness::free_frames;
use crate::pattern::FRAME;
use crate::scenario::{Scenario, scenarios};

pub const SCENARIOS: &[Scenario] = scenarios![huge_page_is_won_back_by_compacting_live_pages];

/// The reverse map: for each frame, the virtual address that maps it, or 0.
type MappedAt = FrameData<'static, AtomicU64, Machine>;

/// Finds the page-table entry from the frame's data, then copies, remaps and flushes.
fn move_page(mapped_at: &MappedAt, from: PhysAddr, to: PhysAddr) -> Move {
    let virt = mapped_at.get(from).unwrap().swap(0, Relaxed);
    mapped_at.get(to).unwrap().store(virt, Relaxed);
    let [source, destination] = [from, to].map(to_virt::<[u64; 512]>);
    // SAFETY: both frames are the callback's, and are in the direct map.
    unsafe {
        destination.copy_from_nonoverlapping(source, 1);
        // Whatever still reaches the old frame must not find the right contents there.
        source.write_bytes(0xdd, 1);
    }
    walk(virt, |entry, page| {
        assert_eq!(page.start(), from, "a frame that is not a mapped page was offered");
        entry.set_addr(x86_64::PhysAddr::new(to.get()), entry.flags());
    })
    .expect("the page is mapped");
    tlb::flush(VirtAddr::new(virt));
    Move::Moved
}

fn huge_page_is_won_back_by_compacting_live_pages() {
    let mapped_at = MappedAt::new(FRAMES);
    mapped_at.cover_ram().unwrap();
    let move_page = |from, to| move_page(&mapped_at, from, to);
    let movable = Backing::new(DATA, page_sizes().up_to(4 * KIB)).lifetime(Lifetime::Movable);
    let mut end = SCRATCH;
    while map_with(end, 16 * KIB, movable).is_ok() {
        end += 4 * FRAME;
    }
    // One page of every four stays.
    let live = (SCRATCH..end).step_by(4 * FRAME as usize);
    let words = live.clone().flat_map(|page| [page, page + FRAME / 2, page + FRAME - 8]);
    assert!(words.clone().all(|word| write(word, word)));
    for page in live.clone() {
        mapped_at.get(page_at(page).unwrap().start()).unwrap().store(page, Relaxed);
        unmap(page + FRAME, 12 * KIB);
    }

    let (free, before) = (free_frames(), FRAMES.fragmentation());
    println!("{before}");
    assert!(free.get() * FRAME > (32 * MIB).get() && before.huge_free == 0);
    assert!(FRAMES.request_page(2 * MIB).alloc().is_err());

    // SAFETY: the callback declines, or remaps the one page that has the frame.
    let declined = unsafe { FRAMES.compact(CompactGoal::all(), |_, _| Move::Declined) };
    assert!(declined.declined.get() > 0 && declined.moved.get() == 0 && declined.huge_free == 0);
    // SAFETY: the callback declines, or remaps the one page that has the frame.
    let one = unsafe { FRAMES.compact(CompactGoal::huge_pages(1), move_page) };
    assert!(one.huge_free == 1 && one.moved.get() <= 128, "{one:?}");
    // SAFETY: the callback declines, or remaps the one page that has the frame.
    let budgeted = unsafe { FRAMES.compact(CompactGoal::all().budget(300), move_page) };
    assert!(budgeted.huge_free >= 3 && budgeted.moved.get() <= 300, "{budgeted:?}");
    // SAFETY: the callback declines, or remaps the one page that has the frame.
    let all = unsafe { FRAMES.compact(CompactGoal::all(), move_page) };
    println!("{all:?}");
    assert!(all.huge_free >= 18 && all.huge_free.abs_diff(before.huge_after_compaction) <= 1);
    assert_eq!(free_frames(), free);

    // Zeroing the pages that were won would wipe any live page that was left in them.
    let (huge, size) = (end.next_multiple_of((2 * MIB).get()), 16 * (2 * MIB));
    map_with(huge, size, Backing::new(DATA, page_sizes())).unwrap();
    assert_eq!(map(huge + size.get(), 2 * MIB).unwrap().pages_2m, 1);
    assert_eq!(page_at(huge).unwrap().size(), 2 * MIB);
    assert!(words.clone().all(|word| read(word) == Some(word)), "a page lost its contents");
    unmap(SCRATCH, Bytes::new(huge - SCRATCH) + size + 2 * MIB);
    assert_no_tables();
}
